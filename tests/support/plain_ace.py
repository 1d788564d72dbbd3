"""A reference ACE-LoRA, on tensors under their published names.

Every text runs at its padded length, each LoRA builds the product BA, each attention builds its
map, and the head builds the whole incidence matrix. There is no dropout.
"""

import torch
import torch.nn.functional as F

K = 5


class PlainAce:
    def __init__(self, base, adapter, heads, masks_pads):
        self.w, self.heads, self.masks_pads = base | adapter, heads, masks_pads
        self.blocks = sum(key.endswith("attn.qkv.weight") for key in base)

    def linear(self, x, name):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, x, name, eps):
        return F.layer_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.w[f"{name}.bias"], eps)

    def attend(self, x, qkv, layer, real=None):
        def adapted(y, part):
            a, b = (self.w[f"layer_{layer}.{part}_proj.w_lora_{matrix}"] for matrix in "AB")
            return (y + F.linear(x, b @ a) / 2).unflatten(-1, (self.heads, -1)).transpose(1, 2)

        q, k, v = map(adapted, qkv, "qkv")
        logits = q @ k.mT / q.shape[-1] ** 0.5
        masked = logits if real is None else logits.masked_fill(~real[:, None, None], -torch.inf)
        attention = masked.softmax(-1)
        first = (logits if real is None else attention)[:, :, 0].mean(1)
        return (attention @ v).transpose(1, 2).flatten(2), first

    def image(self, images):
        w, trunk = self.w, "visual.trunk"
        kernel, bias = (w[f"{trunk}.patch_embed.proj.{suffix}"] for suffix in ("weight", "bias"))
        x = F.conv2d(images, kernel, bias, stride=kernel.shape[-1]).flatten(2).mT
        x = (
            torch.cat([w[f"{trunk}.cls_token"].expand(len(x), -1, -1), x], 1)
            + w[f"{trunk}.pos_embed"]
        )
        for number in range(self.blocks):
            block = f"{trunk}.blocks.{number}"
            y = self.norm(x, f"{block}.norm1", 1e-6)
            qkv = self.linear(y, f"{block}.attn.qkv").chunk(3, -1)
            mixed, scores = self.attend(y, qkv, self.blocks + number)
            x = x + self.linear(mixed, f"{block}.attn.proj")
            y = self.linear(self.norm(x, f"{block}.norm2", 1e-6), f"{block}.mlp.fc1")
            x = x + self.linear(F.gelu(y), f"{block}.mlp.fc2")
        x = self.linear(self.norm(x, f"{trunk}.norm", 1e-6), "visual.head.proj")
        return self.head("img", x, scores, torch.ones_like(scores, dtype=torch.bool))

    def text(self, ids):
        w, table, real = self.w, "text.transformer.embeddings", ids != 0
        x = (
            w[f"{table}.word_embeddings.weight"][ids]
            + w[f"{table}.token_type_embeddings.weight"][0]
        )
        x = x + w[f"{table}.position_embeddings.weight"][: ids.shape[1]]
        x = self.norm(x, f"{table}.LayerNorm", 1e-12)
        for number in range(self.blocks):
            block = f"text.transformer.encoder.layer.{number}"
            qkv = [
                self.linear(x, f"{block}.attention.self.{part}")
                for part in ("query", "key", "value")
            ]
            mixed, scores = self.attend(x, qkv, number, real)
            x = x + self.linear(mixed, f"{block}.attention.output.dense")
            x = self.norm(x, f"{block}.attention.output.LayerNorm", 1e-12)
            y = F.gelu(self.linear(x, f"{block}.intermediate.dense"))
            x = x + self.linear(y, f"{block}.output.dense")
            x = self.norm(x, f"{block}.output.LayerNorm", 1e-12)
        x = self.linear(F.gelu(self.linear(x, "text.proj.0")), "text.proj.2")
        return self.head("text", x, scores, real | (not self.masks_pads))

    def head(self, tower, x, scores, present):
        def adapter(y, kind):
            name = f"{tower}_{kind}_adapter"
            return self.linear(F.leaky_relu(self.linear(y, f"{name}.down"), 0.2), f"{name}.up")

        x, diagonal = (
            F.normalize(x, dim=-1),
            torch.eye(x.shape[1], dtype=torch.bool, device=x.device),
        )
        rows = torch.cat([scores[:, None], (x @ x.mT)[:, 1:]], 1)
        top_scores, indices = rows.masked_fill(
            diagonal | diagonal[0] | ~present[:, None], -torch.inf
        ).topk(K)
        incidence = torch.zeros_like(rows).scatter(2, indices, top_scores.softmax(-1).nan_to_num())
        incidence = incidence + diagonal + incidence[:, :1].mT * diagonal[0]
        return F.normalize(adapter(incidence.mT @ adapter(incidence @ x, "edge"), "node")[:, 0])

    def loss(self, images, ids, labels):
        logits = self.w["logit_scale"] * self.image(images) @ self.text(ids).T
        same = (labels[:, None] == labels).all(-1).fill_diagonal_(False)
        logits, targets = (
            logits.masked_fill(same, -torch.inf),
            torch.arange(len(ids), device=ids.device),
        )
        return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
