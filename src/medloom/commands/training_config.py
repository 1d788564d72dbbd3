"""A request's settings, with what `--init` and the kind of data bring to them."""

from dataclasses import replace

from medloom.commands.configuration import Request, as_sources
from medloom.commands.model_source import open_source
from medloom.commands.resuming import BASE_KEYS
from medloom.core.errors import UserError
from medloom.core.settings import NULLS, Tree, flatten, merge, unflatten
from medloom.data.discover import KINDS, discover, most_common_dimensions
from medloom.engine.settings import ScheduleSettings
from medloom.io.files import absolute, pretty_path
from medloom.io.model_folder import TIMM, ModelFolder, is_name
from medloom.methods import registry
from medloom.methods.settings import ImageRunConfig, RunConfig


def configure(
    request: Request, init: ModelFolder | None = None
) -> tuple[RunConfig, ModelFolder | None]:
    """The checked settings, and the model to start from, which the caller may have open already."""
    given = request.chosen.get("init")
    if init is None and given not in NULLS:
        init = open_source(str(given))
    if request.by_dimensions:
        changes = request.by_dimensions.get(_dimensions(request, init), {})
        request = replace(request, recipe=merge(request.recipe, changes))
    if init is None:
        config = request.config()
        if open_base := registry.base_reader(config.method):
            init = open_base(config)
            config = _on_base(request, init)
    else:
        kind = registry.training_class(request.recipe["method"])
        if (own := init.info.dimensions) not in kind.dimensions:
            raise UserError(
                f"{pretty_path(init.path)} is a model of {KINDS[own]}s, which "
                f"{request.recipe['recipe']} does not take. Give another model or recipe."
            )
        takes_backbone = issubclass(registry.config_class(request.recipe["method"]), ImageRunConfig)
        if own == 2 and init.info.has_backbone != takes_backbone:
            raise UserError(
                f"{pretty_path(init.path)} is another kind of 2D network than {request.recipe['recipe']} "
                "trains. A 2D segmenter starts only from another, or from nothing."
            )
        if init.info.reads_terms and not kind.reads_terms:
            raise UserError(
                f"{pretty_path(init.path)} is a model of SAT's, which {request.recipe['recipe']} cannot "
                "start from. Go on with sat-small, sat-nano or sat-pro, or give another model."
            )
        network, inherited = _from_init(init)
        if request.recipe.get("schedule", {}).get("warmup") == "0":
            # Full steps through a new head would spoil what the encoder has learnt.
            inherited["schedule"] = {"warmup": ScheduleSettings().warmup}
        network = merge(kind.network_settings(init), network)
        config = request.config(network, inherited | kind.default_settings(init))
        config = config.changed({"init": str(given if is_name(given) else absolute(str(given)))})
    return config.changed({"data": {"sources": as_sources(config.data.sources)}}), init


def _on_base(request: Request, base: ModelFolder) -> RunConfig:
    """A base's towers are fixed. Its preparation holds where the recipe has none of its own."""
    kind = registry.training_class(request.recipe["method"])
    offered = kind.default_settings(base)
    own = flatten(request.recipe)
    inherited = unflatten({key: value for key, value in flatten(offered).items() if key not in own})
    config = request.config(kind.network_settings(base), inherited, giver="the base")
    # So that `config.yaml` repeats the run from any working folder.
    folders = {
        key: str(absolute(value))
        for key, value in flatten(config.tree()).items()
        if key in BASE_KEYS and absolute(value).is_dir()
    }
    return config.changed(unflatten(folders))


def _dimensions(request: Request, init: ModelFolder | None) -> int:
    if init:
        return init.info.dimensions
    # `segment` is the recipe that changes for images, and it learns from masks alone.
    with_masks = 2 in request.by_dimensions
    return most_common_dimensions(
        discover(request.config().data), (3, 2) if with_masks else (2, 3), with_masks
    )


def _from_init(init: ModelFolder) -> tuple[Tree, Tree]:
    """The preparation that its network cannot do without, and that which a user may overrule."""
    settings = init.info.settings
    if not init.info.has_backbone:
        return {}, {
            "preparation": {"modalities": settings["preparation"]["modalities"]},
            "data": {"orientation": init.info.orientation},
        }
    from medloom.networks.encoders.timm import timm_config

    images = settings["images"]
    fixed = timm_config(settings["backbone"]["name"]).fixed_input_size
    # ImageNet's size is no choice that was made for this data, so the recipe's stands.
    keys: tuple[str, ...] = (
        ("mean", "std") if str(init.path).startswith(TIMM) else ("mean", "std", "size")
    )
    # A model that saw only 8 bits has no white to hand on.
    keys += ("white",) if images["white"] > 255 else ()
    if init.info.recipe != "open-clip":  # a bare base has no geometry that an adapter learnt
        keys += tuple({"fit", "resampling"} & images.keys())
    network = {"images": {"size": images["size"]}} if fixed else {}
    return network, {"images": {key: images[key] for key in keys}}
