"""A reference SAT that follows the specification, on tensors under their published names.

It shares no code with medloom and has no dropout. It holds every prompt's logits at once, padding
included.
"""

import math

import torch
import torch.nn.functional as F


class PlainSat:
    def __init__(self, state):
        self.w = {key.removeprefix("module."): value for key, value in state.items()}

    def layer(self, name):
        return self.w[f"{name}.weight"], self.w[f"{name}.bias"]

    def mlp(self, name, x):
        for layer in (0, 2):
            x = F.gelu(F.linear(x, *self.layer(f"{name}.{layer}")))
        return x

    def blocks(self, name, x, stride=1):
        for block in (f"{name}.convs.{number}" for number in range(3)):
            if f"{block}.conv.weight" in self.w:
                x = F.conv3d(x, *self.layer(f"{block}.conv"), stride, padding=1)
                x, stride = F.instance_norm(x, None, None, *self.layer(f"{block}.norm")), 1
                x = F.leaky_relu(x, inplace=True)
        return x

    def encode(self, images, tower="backbone"):
        x = images.repeat(1, 3, 1, 1, 1)
        return [x := self.blocks(f"{tower}.encoder.stages.{s}.0", x, 1 + (s > 0)) for s in range(6)]

    def decode(self, skips):
        x, levels = skips[-1], []
        for step, skip in enumerate(skips[-2::-1]):
            x = F.conv_transpose3d(x, *self.layer(f"backbone.decoder.transpconvs.{step}"), 2)
            x = self.blocks(f"backbone.decoder.stages.{step}", torch.cat([x, skip], 1))
            levels.insert(0, x)
        return levels

    def ask(self, q, skips):
        pooled = torch.cat([F.avg_pool3d(skip, 2 ** (5 - s)) for s, skip in enumerate(skips)], 1)
        tokens = self.mlp("projection_layer", pooled.flatten(2).mT)
        width, dtype = q.shape[-1], torch.promote_types(tokens.dtype, torch.float32)
        keys = tokens + positions(pooled.shape[2:], width, dtype).to(tokens.device)
        for name in (f"transformer_decoder.layers.{number}" for number in range(6)):
            packed = (
                self.w[f"{name}.multihead_attn.in_proj_{suffix}"] for suffix in ("weight", "bias")
            )
            inputs = F.layer_norm(q, [width], *self.layer(f"{name}.norm2")), keys, tokens
            query_heads, key_heads, value_heads = (
                F.linear(*arguments).unflatten(-1, (8, -1)).transpose(1, 2)
                for arguments in zip(inputs, *(tensor.chunk(3) for tensor in packed), strict=True)
            )
            attended = (
                (query_heads @ key_heads.mT / math.sqrt(width / 8)).softmax(-1) @ value_heads
            ).transpose(1, 2)
            q = q + F.linear(attended.flatten(2), *self.layer(f"{name}.multihead_attn.out_proj"))
            x = F.layer_norm(q, [width], *self.layer(f"{name}.norm3"))
            x = F.linear(x, *self.layer(f"{name}.linear1")).relu()
            q = q + F.linear(x, *self.layer(f"{name}.linear2"))
        return F.layer_norm(q, [width], *self.layer("transformer_decoder.norm"))

    def loss(self, images, queries, targets, real):
        skips = self.encode(images)
        q, loss = self.ask(queries, skips), 0
        heads = ["mask_embed_proj", *(f"mid_mask_embed_proj.{number}" for number in range(3))]
        for level, (head, features) in enumerate(zip(heads, self.decode(skips), strict=False)):
            logits = self.mlp(head, q) @ features.flatten(2)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            t = targets[..., :: 2**level, :: 2**level, :: 2**level].flatten(2).to(logits.dtype)
            p = logits.sigmoid()
            dice = 1 - (2 * (p * t).sum(2) + 1e-7) / ((p * p).sum(2) + (t * t).sum(2) + 1e-7)
            bce = F.binary_cross_entropy_with_logits(logits, t, reduction="none").mean(2)
            loss = loss + 2 ** (3 - level) / 15 * ((dice + bce) * real).sum() / real.sum()
        return loss

    def regions(self, images, masks):
        """Returns the knowledge stage's embedding of each mask in (B, M, X, Y, Z)."""
        means = []
        for level, features in enumerate(self.encode(images, "atlas_tower")):
            pooled_masks = F.max_pool3d(masks.to(images.dtype), 2**level).flatten(2)
            means.append(
                pooled_masks
                / pooled_masks.sum(2, keepdim=True).clamp(min=1)
                @ features.flatten(2).mT
            )
        return self.mlp("atlas_tower.projection_layer", torch.cat(means, 2))


def positions(grid, width, dtype):
    frequencies = 10000 ** (-torch.arange(0, width // 3, 2, dtype=dtype) / (width // 3))
    coordinates = torch.meshgrid(*map(torch.arange, grid), indexing="ij")
    angles = torch.stack(coordinates, -1).view(-1, 3, 1) * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
