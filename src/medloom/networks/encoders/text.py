"""transformers' BERT, run on a batch's real tokens alone."""

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from medloom.core.tensors import to_device
from medloom.networks.ops.attention import attend
from medloom.networks.settings import TextEncoderSettings


def bert_config(settings: TextEncoderSettings, dropout: float, pad_id: int | None) -> BertConfig:
    return BertConfig(
        vocab_size=settings.vocabulary,
        hidden_size=settings.width,
        num_hidden_layers=settings.blocks,
        num_attention_heads=settings.heads,
        intermediate_size=settings.mlp_width,
        max_position_embeddings=settings.positions,
        type_vocab_size=settings.token_types,
        layer_norm_eps=settings.norm_eps,
        hidden_dropout_prob=dropout,
        pad_token_id=pad_id,
    )


class TextEncoder(nn.Module):
    """Only attention needs a text's tokens in one row. All the rest runs on them packed together,
    so a batch costs what its words cost, and not what its longest text does.
    """

    def __init__(self, settings: TextEncoderSettings, dropout: float) -> None:
        super().__init__()
        self.settings = settings
        bert = BertModel(bert_config(settings, dropout, pad_id=None), add_pooling_layer=False)
        self.embeddings, self.blocks = bert.embeddings, bert.encoder.layer
        for block in self.blocks:
            # ACE-LoRA's blocks have no dropout in their attention.
            block.attention.output.dropout = nn.Identity()

    def forward(self, ids: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """`ids` is (B, N), and `wanted` marks the places to compute: at least all but the pads.
        Both may be on the host, which spares it a wait for the number of places.

        Returns (B, N, D) states, 0 elsewhere, and the first token's last attention, (B, N).
        """
        device = self.embeddings.word_embeddings.weight.device
        places = to_device(wanted.flatten().nonzero()[:, 0], device)
        ids = to_device(ids, device)
        real = ids != self.settings.pad_id

        def in_rows(packed: Tensor) -> Tensor:
            flat = packed.new_zeros(ids.numel(), packed.shape[1]).index_put_((places,), packed)
            return flat.unflatten(0, ids.shape)

        def in_heads(packed: Tensor) -> Tensor:
            return rearrange(in_rows(packed), "b n (h d) -> b h n d", h=self.settings.heads)

        own, positions = ids.flatten()[places][None], places[None] % ids.shape[1]
        x = self.embeddings(own, token_type_ids=torch.zeros_like(own), position_ids=positions)[0]
        for block in self.blocks:
            layers = block.attention.self
            q, k, v = (in_heads(layer(x)) for layer in (layers.query, layers.key, layers.value))
            mixed = attend(q, k, v, real[:, None, None])
            mixed = rearrange(mixed, "b h n d -> (b n) (h d)").index_select(0, places)
            x = block.attention.output(mixed, x)
            x = block.output(block.intermediate(x), x)
        logits = first_token_logits(q, k).masked_fill(~real[:, None], -torch.inf)
        return in_rows(x), logits.softmax(-1).mean(1)


def first_token_logits(q: Tensor, k: Tensor) -> Tensor:
    """From two (B, heads, N, d) to (B, heads, N), in at least float32."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    return (q[:, :, :1].to(dtype) * k.to(dtype)).sum(-1) / q.shape[-1] ** 0.5
