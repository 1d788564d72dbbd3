"""2D encoders: any of timm's models, without its classifier."""

import json
import math
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any

from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.errors import UserError, did_you_mean
from medloom.core.settings import Tree
from medloom.networks.encoders.image import ImageEncoder, wrong_size
from medloom.networks.encoders.transformer import Transformer
from medloom.networks.ops.attention import use_faster_attention
from medloom.networks.ops.convolutions import use_matrix_products
from medloom.networks.ops.norms import sync_batch_norms
from medloom.networks.settings import BackboneSettings

ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet14t_narrow": ("resnet14t", {"stem_width": 8, "channels": (8, 16, 32, 128)}),
}
"""medloom's names for timm models with other arguments. Stored models rely on them."""
TIMM_ATTENTION_LAYERS = {"attn.qkv": "qkv", "attn.proj": "o"}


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
    options = json.loads(settings.arguments or "{}") | options
    if "global_pool" in settings.options:  # timm would move the last norm, and rename it
        options = options | {"fc_norm": False}
    return name, {"in_chans": channels} | options | settings.tree()["options"]


def build_backbone(settings: BackboneSettings, channels: int, size: int) -> nn.Module:
    """Builds a randomly initialised model from (B, C, size, size) images to pooled features."""
    import timm

    name, arguments = timm_arguments(settings, channels, size)
    try:
        # The arguments may come from a model folder, which must not make timm read other files.
        return timm.create_model(name, False, checkpoint_path=None, num_classes=0, **arguments)
    except TypeError as error:
        raise UserError(
            f"{name} does not take these backbone.options or arguments: {error}."
        ) from None
    except AssertionError:
        native = timm_config(settings.name).input_size[-1]
        raise wrong_size(settings.name, size, native) from None


class TimmEncoder(ImageEncoder):
    """Any of timm's models."""

    name = "timm"

    def build(self, settings: Tree, channels: int) -> nn.Module:
        return build_backbone(self.settings, channels, self.size)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(level["num_chs"] for level in self.module.feature_info)

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        return tuple((level["reduction"],) * 2 for level in self.module.feature_info)

    def feature_maps(self, inputs: Tensor) -> list[Tensor]:
        return self.module.forward_intermediates(inputs, intermediates_only=True)

    @cached_property
    def transformer(self) -> Transformer | None:
        from timm.layers import Attention
        from timm.models import VisionTransformer

        vit = self.module
        if type(vit) is not VisionTransformer or not hasattr(vit.patch_embed, "num_patches"):
            return None
        if not isinstance(attention := getattr(vit.blocks[0], "attn", None), Attention):
            return None
        return Transformer(
            embed=lambda images: vit.norm_pre(vit._pos_embed(vit.patch_embed(images))),
            blocks=vit.blocks,
            norm=vit.norm,
            width=vit.embed_dim,
            heads=attention.num_heads,
            patch_size=vit.patch_embed.patch_size[0],
            has_class_token=vit.has_class_token,
            registers=vit.num_reg_tokens,
            attention_layers=TIMM_ATTENTION_LAYERS,
        )

    @staticmethod
    def truncated(backbone: BackboneSettings, blocks: int) -> BackboneSettings:
        return backbone.changed({"options": {"depth": blocks}})

    def stages(self) -> list[list[nn.Parameter]]:
        if self.transformer:
            return self.transformer.stages(self.module)
        from timm.models import group_parameters

        matcher = self.module.group_matcher(coarse=True)
        groups = group_parameters(self.module, matcher, return_values=True)
        stages = [groups[stage] for stage in sorted(groups)]
        if all(weight.ndim == 1 for weight in stages[-1]):  # a last norm is no stage of its own
            stages[-2:] = [stages[-2] + stages[-1]]
        return stages

    def fitted_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Resamples the position embeddings, as timm does when it loads them at another size."""
        from timm.layers import resample_abs_pos_embed

        vit, key = self.module, "encoder.pos_embed"
        if key not in weights or not _resamples_positions(self.settings.name):
            return weights
        grid = [*vit.patch_embed.grid_size]
        prefix = vit.pos_embed.shape[1] - math.prod(grid)
        return weights | {key: resample_abs_pos_embed(weights[key], grid, num_prefix_tokens=prefix)}

    @classmethod
    def input_constraints(cls, settings: Tree) -> Tree:
        name = settings["backbone"]["name"]
        is_fixed = timm_config(name).fixed_input_size and not _resamples_positions(name)
        return {"images": {"size": settings["images"]["size"]}} if is_fixed else {}

    @property
    def native_size(self) -> int:
        return timm_config(self.settings.name).input_size[-1]

    def set_up_for_training(self, network: nn.Module, gradient_checkpointing: bool) -> None:
        use_matrix_products(network)
        use_faster_attention(network)
        if gradient_checkpointing and self.transformer:
            self.transformer.checkpoint_blocks()
        elif gradient_checkpointing:
            try:
                self.module.set_grad_checkpointing()
            except (AssertionError, AttributeError):
                raise UserError(
                    f"timm's {self} has no gradient checkpointing. Set recompute=false."
                ) from None
        if gradient_checkpointing or ranks.world_size() > 1:
            sync_batch_norms(network)


def _resamples_positions(name: str) -> bool:
    """Returns whether only a table of position embeddings ties the model to its input size."""
    from timm.models import is_model_in_modules

    return is_model_in_modules(name, ("vision_transformer", "deit", "eva"))
