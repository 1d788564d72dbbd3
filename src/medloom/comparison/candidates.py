"""The candidates of `compare`: each model with its settings, and its baseline from scratch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.io.files import PathLike
from medloom.io.model_folder import ModelFolder
from medloom.methods.settings import RunConfig
from medloom.networks.encoders.families import IMAGE_ENCODERS, encoder_of
from medloom.training.config import configure
from medloom.training.request import Request

SCRATCH = "scratch"
SIZE = "images.size"
WITH_UNLABELLED = "{} + unlabelled"


@dataclass(frozen=True)
class Candidate:
    name: str
    config: RunConfig
    init: ModelFolder | None
    baseline: str
    """The name of the candidate from random weights that its gain is measured against."""
    variant_of: str | None = None
    """If it also learns from the unlabelled scans, the name of the candidate that does not."""

    def changed(self, changes: Tree) -> "Candidate":
        return replace(self, config=self.config.changed(changes))


def candidates_for(
    models: Mapping[str, ModelFolder], recipe: PathLike, overrides: Mapping[str, Any]
) -> list[Candidate]:
    """Lists each baseline, then its models: those with the same network and preprocessing.

    All 2D encoders get one input size, unless `images.size` is `auto`.
    """

    def configured(changes: Tree) -> dict[str, RunConfig]:
        settings = {
            key: value for key, value in overrides.items() if (key, value) != (SIZE, "auto")
        }
        configs = {}
        for name, model in models.items():
            request = Request.read(recipe, settings | changes | {"init": name})
            try:
                configs[name], _ = configure(request, model)
            except UserError as error:  # `compare` has no --init, so the model is named instead
                raise UserError(str(error).replace("--init", name)) from None
        return configs

    configs = configured({})
    if SIZE not in overrides and (size := _common_size(models, configs)):
        configs = configured({SIZE: size})
    groups: list[list[Candidate]] = []
    for name, config in configs.items():
        from_scratch = _from_scratch(config)
        group = next((group for group in groups if group[0].config == from_scratch), None)
        if group is None:
            baseline = f"{SCRATCH} ({name})" if groups else SCRATCH
            groups.append(group := [Candidate(baseline, from_scratch, None, baseline)])
        title = f"./{name}" if name == SCRATCH else name
        group.append(Candidate(title, config, models[name], group[0].name))
    return [candidate for group in groups for candidate in group]


def against_recipe(
    candidates: Sequence[Candidate], recipe: PathLike, overrides: Mapping[str, Any]
) -> list[Candidate]:
    """Replaces the baselines with the recipe's own planned network, the best one from scratch."""
    settings = {key: value for key, value in overrides.items() if key not in ("adapt", "freeze")}
    config, _ = configure(Request.read(recipe, settings))
    models = (replace(candidate, baseline=SCRATCH) for candidate in candidates if candidate.init)
    return [Candidate(SCRATCH, config, None, SCRATCH), *models]


def with_and_without_unlabelled(candidates: Sequence[Candidate], adds: bool) -> list[Candidate]:
    """Each candidate ignores the unlabelled scans. With `adds`, a variant of each uses them."""
    result = []
    for candidate in candidates:
        if not candidate.config.may_use_unlabelled:
            result.append(candidate)
            continue
        result.append(candidate.changed({"unlabelled": "ignore"}))
        if adds:
            name, variant = candidate.name, candidate.changed({"unlabelled": "use"})
            result.append(replace(variant, name=WITH_UNLABELLED.format(name), variant_of=name))
    return result


def _from_scratch(config: RunConfig) -> RunConfig:
    """A baseline trains all its layers, unless frozen encoders are compared."""
    is_partial = getattr(config, "adapt", None) in ("last-blocks", "lora")
    return config.changed({"init": None} | ({"adapt": "fine-tune"} if is_partial else {}))


def _common_size(models: Mapping[str, ModelFolder], configs: Mapping[str, RunConfig]) -> int | None:
    """Returns about the largest of the 2D encoders' input sizes, if they differ."""
    infos = {
        name: model.info for name, model in models.items() if model.info.encoder in IMAGE_ENCODERS
    }
    sizes = {configs[name].tree()["images"]["size"] for name in infos}
    if len(sizes) < 2:
        return None
    with torch.device("meta"):
        encoders = {name: encoder_of(info) for name, info in infos.items()}
    fixed = {
        name: constraints["images"]["size"]
        for name, encoder in encoders.items()
        if (constraints := encoder.input_constraints(infos[name].settings))
    }
    if len({*fixed.values()}) > 1:
        needs = " and ".join(f"{name} takes only {size}" for name, size in fixed.items())
        raise UserError(f"{needs} pixels. To compare them anyway, add --set {SIZE}=auto.")
    patch = math.lcm(*(e.transformer.patch_size for e in encoders.values() if e.transformer))
    return next(iter(fixed.values()), max(1, round(max(sizes) / patch)) * patch)
