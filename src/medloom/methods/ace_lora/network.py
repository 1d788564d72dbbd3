"""ACE-LoRA's network and losses: two frozen towers, each with LoRA, a projection and a head.

Aydın et al., "ACE-LoRA", 2026, arXiv:2603.17079. B samples have N tokens, of width D in a tower and
E after its projection. Token 0 is the class token.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from medloom.core.autocast import full_precision
from medloom.core.errors import UserError
from medloom.core.settings import resolved
from medloom.core.tensors import to_device
from medloom.methods.ace_lora.heads import HypergraphHead, NoHead, projections
from medloom.methods.ace_lora.settings import AceModel, Blocks
from medloom.networks.encoders.families import IMAGE_ENCODERS
from medloom.networks.encoders.text import TextEncoder, first_token_logits
from medloom.networks.encoders.transformer import Transformer
from medloom.networks.lora import add_lora
from medloom.networks.ops.norms import at_least_float32
from medloom.networks.readout import TokenReadout
from medloom.networks.settings import BackboneSettings
from medloom.tasks.zero_shot.model import ImageTextNetwork

TEXT_LAYERS = {
    "attention.self.query": "q",
    "attention.self.key": "k",
    "attention.self.value": "v",
    "attention.output.dense": "o",
}


class Tokens(NamedTuple):
    """The output of a tower, which is the input of its head."""

    projected: Tensor
    """(B, N, E) unit vectors."""
    attention: Tensor
    """(B, N): the class token's last attention: image logits, or text probabilities."""
    present: Tensor
    """(B, N): the tokens that a head may choose."""


class AceLora(ImageTextNetwork):
    needs_input = False
    """Cached tokens replace the images."""

    def __init__(self, settings: AceModel) -> None:
        super().__init__()
        self.published_faults = settings.published_faults
        projection, lora, heads = resolved(settings.projection), settings.lora, settings.hypergraph
        self.encoder, self.vit = vision_transformer(settings.backbone, settings.images.size)
        self.readout = TokenReadout(self.encoder, self.vit)
        self.side = settings.images.size // self.vit.patch_size
        """The number of patches along each side of an image."""
        self.text_encoder = TextEncoder(resolved(settings.text_encoder), settings.dropout)
        self.requires_grad_(False)
        self.image_projection, self.text_projection = projections(
            self.vit.width, self.side, self.text_encoder.settings.width, projection
        )

        if lora.towers in ("both", "image"):
            blocks = _chosen(self.vit.blocks, lora.image_blocks, "image")
            add_lora(blocks, self.vit.attention_layers, lora, settings.dropout)
        if lora.towers in ("both", "text"):
            blocks = _chosen(self.text_encoder.blocks, lora.text_blocks, "text")
            add_lora(blocks, TEXT_LAYERS, lora, settings.dropout)
        # The published code takes the text's attention logits if the last block has no LoRA.
        self._attends_by_logits = self.published_faults and (
            isinstance(lora.text_blocks, tuple)
            and len(self.text_encoder.blocks) - 1 not in lora.text_blocks
        )
        self.image_head, self.text_head = (
            HypergraphHead(projection.width, heads) if heads.towers in ("both", tower) else NoHead()
            for tower in ("image", "text")
        )
        # The base stores its logarithm, but the released adapter trained the logit scale itself.
        self.scale = nn.Parameter(torch.ones(()))

    def encoder_input(self, images: Tensor) -> Tensor:
        return images

    def image_states(self, images: Any, cached: Sequence[Tensor] = ()) -> Tensor:
        """Returns the image tower's (B, N, D) output. `cached` is that of its frozen blocks."""
        [tokens] = self.readout.finish([*cached] or self.readout.start(images))
        return self.vit.with_one_global_token(tokens)

    def image_tokens(self, images: Any, cached: Sequence[Tensor] = ()) -> Tokens:
        vit, outputs = self.vit, dict[str, Tensor]()

        def keep(parts: str, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
            outputs.update(zip(parts, output.chunk(len(parts), dim=-1), strict=True))

        with ExitStack() as hooks:
            for name, parts in vit.attention_layers.items():
                layer = vit.blocks[-1].get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(keep, parts)))
            states = self.image_states(images, cached)
        q, k = (
            rearrange(vit.with_one_global_token(outputs[part]), "b n (h d) -> b h n d", h=vit.heads)
            for part in "qk"
        )
        present = states.new_ones(states.shape[:2], dtype=torch.bool)
        logits = first_token_logits(q, k).mean(1)
        return Tokens(_projected(self.image_projection, states, present), logits, present)

    def text_tokens(self, ids: Tensor) -> Tokens:
        present = ids != self.text_encoder.settings.pad_id
        if self.published_faults:
            present = torch.ones_like(present)
        longest = int(present.sum(1).max())
        ids, present = ids[:, :longest], present[:, :longest]
        states, logits = self.text_encoder(ids, present)
        is_padding = to_device(ids == self.text_encoder.settings.pad_id, states.device)
        if not self._attends_by_logits:
            logits = logits.masked_fill(is_padding[:, None], -torch.inf).softmax(-1)
        attention, present = logits.mean(1), to_device(present, states.device)
        return Tokens(_projected(self.text_projection, states, present), attention, present)

    def forward(self, images: Any, cached: Sequence[Tensor] = ()) -> Tensor:
        return _embedding(self.image_head, self.image_tokens(images, cached))

    def embed_texts(self, ids: Tensor) -> Tensor:
        return _embedding(self.text_head, self.text_tokens(ids))

    def embed_class(self, ids: Tensor) -> Tensor:
        if not self.published_faults:
            return F.normalize(self.embed_texts(ids).mean(0), dim=0)
        projected, attention, present = self.text_tokens(ids)
        mean = Tokens(projected.mean(0, keepdim=True), attention.mean(0, keepdim=True), present[:1])
        return _embedding(self.text_head, mean)[0]

    @torch.enable_grad()
    def match_map(self, image: Tensor, direction: Tensor) -> Tensor:
        """Estimates, to first order, the similarity lost by replacing each patch with the mean.

        It sums over the later half of the blocks, because the early blocks' gradients are noisy.
        """
        states: list[Tensor] = []
        with ExitStack() as hooks:
            for block in self.vit.blocks[len(self.vit.blocks) // 2 :]:
                hook = block.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
                hooks.enter_context(hook)
            match = (self(image[None].requires_grad_()) * direction).sum()
        gradients = self.vit.patches(torch.cat(torch.autograd.grad(match, states)))
        patches = self.vit.patches(torch.cat(states).detach())  # (blocks, N − 1, D)
        effects = (gradients * (patches - patches.mean(1, keepdim=True))).sum((0, 2))
        return effects.view(self.side, self.side)


def _chosen(blocks: Iterable[nn.Module], choice: Blocks, tower: str) -> list[nn.Module]:
    blocks = [*blocks]
    if not isinstance(choice, tuple):
        return blocks[-(choice or 0) :]
    if max(choice) >= len(blocks):
        raise UserError(
            f"lora.{tower}_blocks names block {max(choice)}, but the {tower} tower has only the "
            f"blocks 0 to {len(blocks) - 1}."
        )
    return [block for index, block in enumerate(blocks) if index in choice]


def vision_transformer(backbone: BackboneSettings, size: int) -> tuple[nn.Module, Transformer]:
    """Builds a ViT for RGB images, and returns it with its parts."""
    settings = {"backbone": backbone.tree(), "images": {"size": size}}
    encoder = IMAGE_ENCODERS[backbone.library](settings, channels=3)
    if (vit := encoder.transformer) is None:
        raise UserError(
            f"{encoder} is not a plain ViT, and the hypergraph head needs a ViT's patch "
            "tokens, class token and attention. Give another base."
        )
    if size % vit.patch_size:
        raise UserError(
            f"images.size must be a multiple of the {vit.patch_size}-pixel patch, not {size}."
        )
    return encoder.module, vit


def _projected(projection: nn.Module, states: Tensor, present: Tensor) -> Tensor:
    # Rounding would change which tokens are selected, so mixed precision ends here.
    with full_precision(states.device):
        return F.normalize(projection(at_least_float32(states), present), dim=-1)


def _embedding(head: nn.Module, tokens: Tokens) -> Tensor:
    with full_precision(tokens.projected.device):
        return F.normalize(head(*tokens), dim=-1)


def label_guided_loss(logits: Tensor, groups: Tensor) -> Tensor:
    """Sums InfoNCE on (B, B) logits. Samples of one label group are not each other's negatives."""
    indices = torch.arange(len(groups), device=groups.device)
    excluded = (groups[:, None] == groups) & (indices[:, None] != indices)
    return _symmetric_cross_entropy(logits.masked_fill(excluded, -torch.inf), indices)


def shared_findings_loss(logits: Tensor, findings: Tensor, weight: float) -> Tensor:
    """Uses soft targets, for small data sets, after MedCLIP (Wang et al., 2022, arXiv:2210.10163).

    A report's target for an image is `weight` times the cosine of their `findings`, plus 1 if the
    two are a pair.
    """
    targets = weight * findings @ findings.T + torch.eye(len(logits), device=logits.device)
    return _symmetric_cross_entropy(logits, targets / targets.sum(1, keepdim=True))


def _symmetric_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    images, texts = (F.cross_entropy(x, targets, reduction="sum") for x in (logits, logits.T))
    return (images + texts) / 2
