"""transformers' BERT, run without computing the padding tokens."""

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from medloom.core.tensors import to_device
from medloom.networks.ops.attention import attend
from medloom.networks.ops.norms import at_least_float32
from medloom.networks.settings import TextEncoderSettings


class TextEncoder(nn.Module):
    """Packs a batch's tokens, so that the cost follows their number and not the longest text.

    Only attention needs the padded (B, N) layout.
    """

    def __init__(self, settings: TextEncoderSettings, dropout: float) -> None:
        super().__init__()
        self.settings = settings
        config = BertConfig(**settings.for_transformers(dropout), pad_token_id=None)
        bert = BertModel(config, add_pooling_layer=False)
        self.embeddings, self.blocks = bert.embeddings, bert.encoder.layer
        for block in self.blocks:
            # ACE-LoRA's blocks have no dropout in their attention.
            block.attention.output.dropout = nn.Identity()

    def forward(self, ids: Tensor, computed: Tensor) -> tuple[Tensor, Tensor]:
        """Returns (B, N, D) states, 0 where not computed, and the last `first_token_logits`.

        `ids` is (B, N), and `computed` marks the tokens to compute: at least all but the padding.
        Both may be on the host, which saves a device synchronisation to count the tokens.
        """
        device = self.embeddings.word_embeddings.weight.device
        indices = to_device(computed.flatten().nonzero()[:, 0], device)
        ids = to_device(ids, device)
        not_padding = ids != self.settings.pad_id

        def unpack(packed: Tensor) -> Tensor:
            flat = packed.new_zeros(ids.numel(), packed.shape[1]).index_put_((indices,), packed)
            return flat.unflatten(0, ids.shape)

        def split_heads(packed: Tensor) -> Tensor:
            return rearrange(unpack(packed), "b n (h d) -> b h n d", h=self.settings.heads)

        packed_ids, positions = ids.flatten()[indices][None], indices[None] % ids.shape[1]
        types = torch.zeros_like(packed_ids)
        x = self.embeddings(packed_ids, token_type_ids=types, position_ids=positions)[0]
        for block in self.blocks:
            layers = block.attention.self
            q, k, v = (split_heads(layer(x)) for layer in (layers.query, layers.key, layers.value))
            attended = attend(q, k, v, not_padding[:, None, None])
            attended = rearrange(attended, "b h n d -> (b n) (h d)").index_select(0, indices)
            x = block.attention.output(attended, x)
            x = block.output(block.intermediate(x), x)
        return unpack(x), first_token_logits(q, k)


def first_token_logits(q: Tensor, k: Tensor) -> Tensor:
    """Returns the first token's (B, heads, N) attention logits from (B, heads, N, d) tensors."""
    return (at_least_float32(q[:, :, :1]) * at_least_float32(k)).sum(-1) / q.shape[-1] ** 0.5
