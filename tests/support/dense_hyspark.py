"""A reference HySparK: dense layers multiplied by a mask, on the published state dict.

It shares no code with medloom. The tests compare against it, and the benchmark uses it as the
baseline.
"""

import torch
import torch.nn.functional as F


class DenseHySparK:
    def __init__(self, state, heads):
        """`state` is a published pre-training state dict."""
        self.state = {key.removeprefix("sparse_encoder."): value for key, value in state.items()}
        self.heads = heads

    def layer(self, name):
        return self.state[f"{name}.weight"], self.state[f"{name}.bias"]

    def members(self, name):
        prefix = f"{name}."
        numbers = {
            int(key[len(prefix) :].split(".")[0]) for key in self.state if key.startswith(prefix)
        }
        return [f"{name}.{number}" for number in sorted(numbers)]

    def conv(self, name, x, groups=1):
        weight, bias = self.layer(name)
        return F.conv3d(x, weight, bias, padding=weight.shape[-1] // 2, groups=groups)

    def norm(self, name, x, eps):
        return F.layer_norm(x, x.shape[-1:], *self.layer(name), eps=eps)

    def branch(self, name, x):
        return self.mix(name, self.conv(f"{name}.conv1", x, groups=x.shape[1]))

    def mix(self, name, x):
        x = self.norm(f"{name}.norm", x.movedim(1, -1), 1e-6).movedim(-1, 1).contiguous()
        return self.conv(f"{name}.conv3", F.gelu(self.conv(f"{name}.conv2", x)))

    def attend(self, tokens):
        """Runs the transformer on one sample's visible tokens, (T, D)."""
        for name in self.members("mae.blocks"):
            qkv = F.linear(
                self.norm(f"{name}.norm1", tokens, 1e-5), *self.layer(f"{name}.attn.qkv")
            )
            q, k, v = qkv.view(len(tokens), 3, self.heads, -1).permute(1, 2, 0, 3)
            attention = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
            mixed = (attention @ v).transpose(0, 1).flatten(1)
            tokens = tokens + F.linear(mixed, *self.layer(f"{name}.attn.proj"))
            wide = F.linear(
                self.norm(f"{name}.norm2", tokens, 1e-5), *self.layer(f"{name}.mlp.fc1")
            )
            tokens = tokens + F.linear(F.gelu(wide), *self.layer(f"{name}.mlp.fc2"))
        return self.norm("mae.norm", tokens, 1e-5)

    def encode(self, volumes, visible=None):
        def masked(x):
            return x if visible is None else x * spread(visible, x)

        x = masked(self.conv("embeddings.stem", masked(volumes)))
        features = []
        for level in range(1, 6):
            for name in self.members(f"embeddings.layer{level}"):
                x = x + masked(self.branch(name, x))
            if level < 5:
                features.append(masked(self.conv(f"embeddings.expend{level}", x)))
                x = F.max_pool3d(features[-1], 2)
        tokens = x.movedim(1, -1) + positions(x.shape[2:], x.shape[1]).to(x)
        attended = torch.zeros_like(tokens)
        everywhere = torch.ones(tokens.shape[:4], dtype=torch.bool, device=tokens.device)
        for sample, sample_visible in enumerate(everywhere if visible is None else visible):
            attended[sample][sample_visible] = self.attend(tokens[sample][sample_visible]).to(
                tokens.dtype
            )
        return [*features, attended.movedim(-1, 1).contiguous()]

    def double(self, name, x):
        for conv, norm in ((0, 1), (3, 4)):
            x = self.conv(f"{name}.conv.{conv}", x)
            x = F.batch_norm(
                x, None, None, *self.layer(f"{name}.conv.{norm}"), training=True
            ).relu_()
        return x

    def reconstruct(self, volumes, visible):
        skips = []
        # All five levels are projected, as published, although the last is unused.
        for index, features in enumerate(reversed(self.encode(volumes, visible))):
            filled = torch.where(
                spread(visible, features), features, self.state[f"mask_tokens.{index}"]
            )
            skips.append(self.conv(f"densify_projs.{index}", filled))
        h = skips[0]
        for index in range(4):
            if index:
                h = self.double(f"dense_decoder.fuse.{index}", torch.cat([h, skips[index]], dim=1))
            h = F.conv_transpose3d(h, *self.layer(f"dense_decoder.dec.{index}.up_sample"), stride=2)
            h = self.double(f"dense_decoder.dec.{index}", h)
        return self.conv("dense_decoder.proj", h)

    def segment(self, volumes):
        """Returns segmentation logits. The state dict must be the fine-tuning network's."""
        *skips, x = self.encode(volumes)
        for level, skip in reversed([*enumerate(skips, start=1)]):
            name = f"decoder.decoder{level}"
            up = f"{name}.up_block"
            wide = F.conv_transpose3d(x, *self.layer(f"{up}.conv1"), 2, 1, groups=x.shape[1])
            x = self.mix(up, wide) + F.conv_transpose3d(x, *self.layer(f"{up}.res_conv"), 2)
            x = torch.cat([skip + self.branch(f"{name}.layer", skip), F.pad(x, (1, 0) * 3)], 1)
            y = F.leaky_relu(F.instance_norm(self.conv(f"{name}.fusion.conv1", x)))
            y = F.instance_norm(self.conv(f"{name}.fusion.conv2", y))
            x = F.leaky_relu(y + F.instance_norm(self.conv(f"{name}.fusion.conv3", x)))
        return self.conv("decoder.out.conv", x)

    def loss(self, volumes, visible):
        """`visible` is (B, x, y, z), true where a patch is not masked."""
        predicted, target = (
            patches(x)[~visible] for x in (self.reconstruct(volumes, visible), volumes)
        )
        target = (target - target.mean(-1, keepdim=True)) / (
            target.var(-1, keepdim=True) + 1e-6
        ).sqrt()
        return F.mse_loss(predicted, target)


def spread(visible, like):
    mask = visible[:, None]
    for axis in (2, 3, 4):
        mask = mask.repeat_interleave(like.shape[axis] // mask.shape[axis], axis)
    return mask


def patches(volumes):
    cubes = volumes.unfold(2, 16, 16).unfold(3, 16, 16).unfold(4, 16, 16)
    return cubes.movedim(1, 4).flatten(4)


def positions(grid, width):
    n = width // 6
    omega = 10000 ** (-torch.arange(n, dtype=torch.float64) / n)
    coordinates = torch.meshgrid(*map(torch.arange, grid), indexing="ij")
    return torch.cat(
        [wave(axis[..., None] * omega) for axis in coordinates for wave in (torch.sin, torch.cos)],
        -1,
    )
