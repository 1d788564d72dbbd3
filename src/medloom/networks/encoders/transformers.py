"""2D encoders: the vision models of Hugging Face's transformers, run by that library."""

import json
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.networks.encoders.image import ImageEncoder
from medloom.networks.encoders.transformer import Transformer
from medloom.networks.settings import BackboneSettings


class Architecture(NamedTuple):
    model_class: str
    blocks: str
    norm: str
    attention: tuple[str, str]
    """A block's attention module, and its output layer."""
    has_class_token: bool = True
    interpolates_on_request: bool = True
    """Whether it fits its position embeddings to the image only if it is asked to."""
    model_arguments: tuple[tuple[str, bool], ...] = ()


_DINO = "encoder.layer", "layernorm", ("attention", "o_proj")
_CLIP = "encoder.layers", "post_layernorm", ("self_attn", "out_proj")
ARCHITECTURES = {
    # A ViT's pooler is untrained in most checkpoints, so its features are the class token.
    "vit": Architecture(
        *("ViTModel", "layers", "layernorm", ("attention", "o_proj")),
        model_arguments=(("add_pooling_layer", False),),
    ),
    "dinov2": Architecture("Dinov2Model", *_DINO, interpolates_on_request=False),
    "dinov2_with_registers": Architecture(
        "Dinov2WithRegistersModel", *_DINO, interpolates_on_request=False
    ),
    "clip": Architecture("CLIPVisionModel", *_CLIP),
    "siglip": Architecture("SiglipVisionModel", *_CLIP, has_class_token=False),
}
"""By the `model_type` of a `config.json`."""

CONFIG_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "mlp_ratio"),
    *("hidden_act", "layer_norm_eps", "image_size", "patch_size", "num_channels", "qkv_bias"),
    *("use_swiglu_ffn", "num_register_tokens", "use_mask_token", "vision_use_head"),
)
"""Only these reach the library, since another key could make it download an attention kernel."""


def model_and_config(name: str, arguments: Tree) -> tuple[Any, Any]:
    """Returns the library's model class, and its config."""
    import transformers

    if name not in ARCHITECTURES:
        raise UserError(f"backbone.name is {name}. transformers has {', '.join(ARCHITECTURES)}.")
    model_class = getattr(transformers, ARCHITECTURES[name].model_class)
    known = {key: arguments[key] for key in CONFIG_KEYS if key in arguments}
    return model_class, model_class.config_class(**known)


class VisionModel(nn.Module):
    """From (B, C, H, W) images of any size to pooled features, like a model of timm."""

    def __init__(self, name: str, model: Any) -> None:
        super().__init__()
        self.model, self.num_features = model, model.config.hidden_size
        on_request = ARCHITECTURES[name].interpolates_on_request
        self.options = {"interpolate_pos_encoding": True} if on_request else {}

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        if output.pooler_output is not None:
            return output.pooler_output
        tokens = output.last_hidden_state
        return tokens[:, 0] if hasattr(self.model.embeddings, "cls_token") else tokens.mean(1)

    def embed(self, images: Tensor) -> Tensor:
        tokens = self.model.embeddings(images, **self.options)
        return getattr(self.model, "pre_layrnorm", nn.Identity())(tokens)  # the library's spelling


class TransformersEncoder(ImageEncoder):
    name = "transformers"

    def build(self, settings: Tree, channels: int) -> nn.Module:
        name, arguments = self.settings.name, json.loads(self.settings.arguments or "{}")
        model_class, config = model_and_config(name, arguments | {"num_channels": channels})
        return VisionModel(name, model_class(config, **dict(ARCHITECTURES[name].model_arguments)))

    @cached_property
    def transformer(self) -> Transformer:
        architecture, model = ARCHITECTURES[self.settings.name], self.module.model
        attention, output = architecture.attention
        layers = {f"{attention}.{part}_proj": part for part in "qkv"}
        return Transformer(
            embed=self.module.embed,
            blocks=model.get_submodule(architecture.blocks),
            norm=model.get_submodule(architecture.norm),
            width=model.config.hidden_size,
            heads=model.config.num_attention_heads,
            patch_size=model.config.patch_size,
            has_class_token=architecture.has_class_token,
            registers=getattr(model.config, "num_register_tokens", 0),
            attention_layers=layers | {f"{attention}.{output}": "o"},
            block_arguments=(None,),  # no attention mask
        )

    @staticmethod
    def truncated(backbone: BackboneSettings, blocks: int) -> BackboneSettings:
        return backbone.with_arguments({"num_hidden_layers": blocks})

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.transformer.width,) * len(self.transformer.blocks)

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        return ((self.transformer.patch_size,) * 2,) * len(self.transformer.blocks)

    def feature_maps(self, inputs: Tensor) -> list[Tensor]:
        vit, tokens = self.transformer, self.transformer.embed(inputs)
        grid = [side // vit.patch_size for side in inputs.shape[2:]]
        outputs = [tokens := vit.run(block, tokens) for block in range(len(vit.blocks))]
        return [vit.patches(output).mT.unflatten(2, grid) for output in outputs]

    def stages(self) -> list[list[nn.Parameter]]:
        return self.transformer.stages(self.module)

    def set_up_for_training(self, network: nn.Module, gradient_checkpointing: bool) -> None:
        if gradient_checkpointing:
            self.transformer.checkpoint_blocks()
