"""2D encoders: any of timm's models, without its classifier."""

from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.errors import UserError, did_you_mean
from medloom.core.settings import Tree
from medloom.networks.encoders.base import Encoder
from medloom.networks.ops.attention import use_faster_attention
from medloom.networks.ops.convolutions import use_matrix_products
from medloom.networks.ops.norms import sync_batch_norms
from medloom.networks.settings import BackboneSettings

ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet14t_narrow": ("resnet14t", {"stem_width": 8, "channels": (8, 16, 32, 128)}),
}
"""medloom's names for timm models with other arguments. Stored models rely on them."""


def timm_config(name: str) -> Any:
    """Returns timm's config of a registered model, such as `resnet18` or `resnet18.a1_in1k`."""
    import timm

    if name in ALIASES:
        return timm.models.PretrainedCfg()
    if not timm.is_model(name):
        for plugin in entry_points(group="medloom.backbones"):
            plugin.load()  # this registers its models with timm
    # This also keeps out `hf-hub:` and `local-dir:`, since the name may come from a model folder.
    if not timm.is_model(name):
        hint = did_you_mean(name, timm.list_models())
        raise UserError(f"timm has no model named {name}. {hint}".strip())
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise UserError(f"timm has no weights named {name}. {did_you_mean(name, tagged)}") from None


def timm_arguments(settings: BackboneSettings, channels: int, size: int) -> tuple[str, Tree]:
    """Returns timm's name for the model, and the arguments that build it."""
    name, options = ALIASES.get(settings.name, (settings.name, {}))
    if timm_config(settings.name).fixed_input_size:
        options = {"img_size": size}
    if "global_pool" in settings.options:  # timm would move the last norm, and rename it
        options = options | {"fc_norm": False}
    return name, {"in_chans": channels} | options | settings.tree()["options"]


def build_backbone(settings: BackboneSettings, channels: int, size: int) -> nn.Module:
    """Builds a randomly initialised model from (B, C, size, size) images to pooled features."""
    import timm

    name, arguments = timm_arguments(settings, channels, size)
    try:
        return timm.create_model(name, num_classes=0, **arguments)
    except TypeError as error:
        raise UserError(f"{name} does not take these backbone.options: {error}.") from None
    except AssertionError:
        raise _wrong_size(settings.name, size) from None


def build_vision_transformer(settings: BackboneSettings, size: int) -> Any:
    """Builds a plain ViT that takes RGB images and has a class token."""
    from timm.models import VisionTransformer

    vit: Any = build_backbone(settings, 3, size)
    is_plain = type(vit) is VisionTransformer and vit.num_prefix_tokens == 1
    is_supported = is_plain and vit.global_pool == settings.options.get("global_pool", "token")
    if not is_supported or vit.no_embed_class:
        raise UserError(
            f"{settings.name} is not a plain ViT with a class token. Give another base."
        )
    side, _ = vit.patch_embed.patch_size
    if size % side:
        raise UserError(f"images.size must be a multiple of the {side}-pixel patch, not {size}.")
    return vit


class TimmEncoder(Encoder[BackboneSettings]):
    """Any of timm's models. Its forward pass gives the pooled features."""

    name, settings_key, settings_class = "timm", "backbone", BackboneSettings
    module: Any

    def build(self, settings: Tree, channels: int) -> nn.Module:
        return build_backbone(self.settings, channels, settings["images"]["size"])

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(level["num_chs"] for level in self.module.feature_info)

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        return tuple((level["reduction"],) * 2 for level in self.module.feature_info)

    @property
    def pooled_width(self) -> int:
        return feature_width(self.module)

    def feature_maps(self, inputs: Tensor) -> list[Tensor]:
        return self.module.forward_intermediates(inputs, intermediates_only=True)

    def pooled(self, inputs: Tensor) -> Tensor:
        return self.module(inputs)

    @classmethod
    def input_constraints(cls, settings: Tree) -> Tree:
        is_fixed = timm_config(settings["backbone"]["name"]).fixed_input_size
        return {"images": {"size": settings["images"]["size"]}} if is_fixed else {}

    def check_input(self, shape: Sequence[int]) -> None:
        # Many models need a minimum size or a multiple of their patch, and say so only when called.
        try:
            with torch.no_grad():
                self.module.eval()(torch.zeros(1, *shape))
        except (AssertionError, RuntimeError):
            raise _wrong_size(self.settings.name, shape[-1]) from None

    def set_up_for_training(self, network: nn.Module, gradient_checkpointing: bool) -> None:
        use_matrix_products(network)
        use_faster_attention(network)
        if gradient_checkpointing:
            try:
                self.module.set_grad_checkpointing()
            except (AssertionError, AttributeError):
                raise UserError(
                    f"timm's {self} has no gradient checkpointing. Set recompute=false."
                ) from None
        if gradient_checkpointing or ranks.world_size() > 1:
            sync_batch_norms(network)

    def __str__(self) -> str:
        return self.settings.name


def _wrong_size(name: str, size: int) -> UserError:
    native = timm_config(name).input_size[-1]
    return UserError(f"{name} cannot take images of {size} pixels. Try --set images.size={native}.")


def freeze_first_stages(backbone: Any, stages: int) -> None:
    """Freezes `stages` stages, counting the stem, but never the last or batch norm statistics."""
    from timm.models import group_parameters

    if stages:
        groups = group_parameters(backbone, backbone.group_matcher(coarse=True), return_values=True)
        for stage in sorted(groups)[:-1][:stages]:
            for weight in groups[stage]:
                weight.requires_grad_(False)


def feature_width(backbone: Any) -> int:
    return getattr(backbone, "head_hidden_size", None) or backbone.num_features
