"""medloom's names for the tensors of transformers, and of SAT's and SAT-Pretrain's files."""

TRANSFORMERS = {
    r"^(bert|mpnet)\.": "",
    r"^(pooler|cls|lm_head)\..*|^embeddings\.(position|token_type)_ids$": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^(?=embeddings\.|encoder\.)": "text_encoder.model.",
}
TEXT = {
    r"^module\.": "",
    r"^text_tower\.biolord\.(pooler\..*|embeddings\.position_ids)$|.*\.all_modules\..*": "",
    r"^text_tower\.biolord\.": "text_encoder.model.",
    r"^projection_layer\.": "text_projection.layers.",
    r"^modality_embed\.": "modalities.",
    r"^temperature$": "log_scale",
    r"^atlas_tower\.encoder\.stages\.(\d)\.0\.convs\.": r"encoder.levels.\1.",
    r"^atlas_tower\.projection_layer\.": "token_projection.",
}
NETWORK = {
    r"^module\.": "",
    r".*\.(all_modules|norm1)\..*": "",
    r"^backbone\.encoder\.stages\.(\d)\.0\.convs\.": r"encoder.levels.\1.",
    # The published decoder counts from its coarsest level.
    **{
        rf"^backbone\.decoder\.stages\.{n}\.convs": f"decoder.levels.{4 - n}.blocks"
        for n in range(5)
    },
    **{rf"^backbone\.decoder\.transpconvs\.{n}": f"decoder.levels.{4 - n}.up" for n in range(5)},
    r"^projection_layer\.": "token_projection.",
    r"^mask_embed_proj\.": "mask_heads.0.",
    **{rf"^mid_mask_embed_proj\.{n}\.": f"mask_heads.{n + 1}." for n in range(3)},
    r"^transformer_decoder\.": "query_decoder.",
    r"\.multihead_attn\.": ".attention.",
    r"\.norm2\.": ".attention_norm.",
    r"\.norm3\.": ".mlp_norm.",
    r"\.linear1\.": ".widen.",
    r"\.linear2\.": ".narrow.",
}
