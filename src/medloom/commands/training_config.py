"""A request's settings, with what `--init` and the kind of data bring to them."""

from dataclasses import replace

from medloom.commands.configuration import Request, as_sources
from medloom.commands.model_source import open_source
from medloom.core.errors import UserError
from medloom.core.settings import NULLS, Tree, merge
from medloom.data.discover import KINDS, discover
from medloom.engine.settings import ScheduleSettings
from medloom.io.files import absolute, shown
from medloom.io.model_folder import TIMM, ModelFolder
from medloom.methods import registry
from medloom.methods.settings import RunConfig


def configure(
    request: Request, init: ModelFolder | None = None
) -> tuple[RunConfig, ModelFolder | None]:
    """The checked settings, and the model of `--init`, which the caller may have open already."""
    given = request.chosen.get("init")
    if init is None and given not in NULLS:
        init = open_source(str(given))
    if request.for_volumes and _dimensions(request, init) == 3:
        request = replace(request, recipe=merge(request.recipe, request.for_volumes))
    if init is None:
        config = request.config()
    else:
        kind = registry.training_class(request.recipe["method"])
        if (own := init.info.dimensions) not in kind.dimensions:
            raise UserError(
                f"{shown(init.path)} is a model of {KINDS[own]}s, which "
                f"{request.recipe['recipe']} does not take. Give another model or recipe."
            )
        network, inherited = _from_init(init)
        if request.recipe.get("schedule", {}).get("warmup") == "0":
            # Full steps through a new head would spoil what the encoder has learnt.
            inherited["schedule"] = {"warmup": ScheduleSettings().warmup}
        config = request.config(merge(kind.network_settings(init), network), inherited)
        is_name = str(given).startswith(TIMM)
        config = config.changed({"init": str(given if is_name else absolute(str(given)))})
    return config.changed({"data": {"sources": as_sources(config.data.sources)}}), init


def _dimensions(request: Request, init: ModelFolder | None) -> int:
    if init:
        return init.info.dimensions
    found = [case.dimensions for case in discover(request.config().data).cases]
    return max((2, 3), key=found.count)


def _from_init(init: ModelFolder) -> tuple[Tree, Tree]:
    """The preparation that its network cannot do without, and that which a user may overrule."""
    settings = init.info.settings
    if init.info.dimensions == 3:
        return {}, {"preparation": {"modalities": settings["preparation"]["modalities"]}}
    from medloom.networks.backbone import timm_config

    images = settings["images"]
    fixed = timm_config(settings["backbone"]["name"]).fixed_input_size
    # ImageNet's size is no choice that was made for this data, so the recipe's stands.
    keys: tuple[str, ...] = (
        ("mean", "std") if str(init.path).startswith(TIMM) else ("mean", "std", "size")
    )
    # A model that saw only 8 bits has no white to hand on.
    keys += ("white",) if images["white"] > 255 else ()
    network = {"images": {"size": images["size"]}} if fixed else {}
    return network, {"images": {key: images[key] for key in keys}}
