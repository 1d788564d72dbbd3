"""The base class of all settings, their resume rules, and their validation messages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from medloom.core.errors import UserError, listing

Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Shape = tuple[Count, Count, Count]
Spacing = tuple[Positive, Positive, Positive]
Tree = dict[str, Any]

NULLS = (None, "null", "~", "")

T = TypeVar("T")
S = TypeVar("S", bound="Settings")


COMMON_NAMES = {
    "patch_size roi_size crop_size": ("crop", "images.size"),
    "image_size img_size input_size resolution": ("images.size", "crop"),
    "gradient_checkpointing grad_checkpointing activation_checkpointing": ("recompute",),
    "gradient_accumulation gradient_accumulation_steps accumulate_grad_batches": (
        "micro_batch_size",
    ),
    "mixed_precision amp dtype": ("precision",),
    "deep_supervision": ("supervised_scales",),
    "learning_rate initial_lr": ("optimizer.lr",),
    "grad_clip clip_grad gradient_clipping gradient_clip_val max_grad_norm": ("optimizer.clip",),
    "scheduler lr_scheduler": ("schedule.shape",),
    "warmup_ratio warmup_steps warmup_epochs": ("schedule.warmup",),
    "max_epochs num_epochs": ("epochs",),
    "max_steps iterations": ("steps",),
    "accelerator": ("device",),
    "opt": ("optimizer.name",),
    "pretrained pretrained_weights": ("init",),
    "freeze_backbone freeze_encoder": ("freeze",),
    "class_weights": ("balance",),
    "limit_val_batches": ("validation_cases",),
    "num_workers": ("workers",),
    "gpus num_gpus": ("devices",),
    "spacing target_spacing pixdim": ("preparation.spacing_mm",),
    "normalization normalisation": ("preparation.intensity", "images.mean"),
    "preprocessing": ("preparation", "images"),
    "augmentation": ("variation", "views", "augment"),
    "sliding_window": ("window",),
    "sw_batch_size": ("window.batch",),
    "oversample_foreground_percent": ("foreground", "sampling.foreground"),
    "val_interval check_val_every_n_epoch": ("validate_every",),
    "architecture model": ("network", "backbone.name"),
}
"""Maps other libraries' names to medloom's keys. Those that a recipe has are suggested."""
MIN_SIMILARITY = 0.75


class Resume(Enum):
    """Whether a setting may change on resume. A field declares its rule with `Annotated`.

    Under every rule but `MACHINE`, a setting that the user does not give keeps its saved value.
    """

    MUST_MATCH = auto()
    """The default: a value that differs from the saved one is refused."""
    FITTED = auto()
    """It must match, but is compared only after it has been fitted to the data."""
    MEASURED = auto()
    """It must match, but `auto` always takes the saved value, because the machine decided it."""
    MAY_CHANGE = auto()
    """It changes only speed, memory or logging."""
    MACHINE = auto()
    """It may change, and unless it is given it is chosen again for the current machine."""
    PATH = auto()
    """Files may move, so their content is compared instead."""
    PATH_OR_HUB = auto()
    """Like `PATH`, for a folder or a name on the Hugging Face Hub."""

    @property
    def is_strict(self) -> bool:
        """Whether a value that differs from the saved one is refused."""
        return self in (Resume.MUST_MATCH, Resume.FITTED, Resume.MEASURED)

    @property
    def is_path(self) -> bool:
        return self in (Resume.PATH, Resume.PATH_OR_HUB)


class Settings(BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _read_nulls(cls, values: Any) -> Any:
        # YAML is loaded as plain text, so `null` means "nothing" only where a field allows that.
        if not isinstance(values, dict):
            return values
        fields = cls.model_fields
        optional = {key for key in fields if type(None) in get_args(fields[key].annotation)}
        return {
            key: None if key in optional and value in NULLS else value
            for key, value in values.items()
        }

    @classmethod
    def resume_rule(cls, key: str) -> Resume:
        """Returns the rule of a dotted key, or else that of the nearest group around it."""
        fields = _fields(cls)
        while key:
            if key in fields and ".NAME." not in key:
                rules = (rule for rule in fields[key].metadata if isinstance(rule, Resume))
                return next(rules, Resume.MUST_MATCH)
            key = key.rpartition(".")[0]
        return Resume.MUST_MATCH

    def tree(self) -> Tree:
        return self.model_dump(mode="json")

    def changed(self: S, changes: Tree) -> S:
        """Returns a validated copy with `changes` merged in."""
        return check(type(self), merge(self.tree(), changes))

    def filled(self: S, values: Tree) -> S:
        """Returns a copy that takes those of the values whose setting is `auto`."""
        current = flatten(self.tree())
        chosen = {key: value for key, value in flatten(values).items() if current[key] == "auto"}
        return self.changed(unflatten(chosen))


def resolved(value: T | Auto) -> T:
    """Returns a setting whose `auto` must already have been resolved."""
    assert value != "auto", "an `auto` setting was used before it was resolved"
    return value


def merge(base: Tree, *layers: Tree) -> Tree:
    """Merges nested dictionaries key by key; the later layer wins."""
    merged = dict(base)
    for layer in layers:
        for key, value in layer.items():
            nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge(merged[key], value) if nested else value
    return merged


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """Converts `{"a": {"b": 1}}` to `{"a.b": 1}`."""
    flat: Tree = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def unflatten(flat: Mapping[str, Any]) -> Tree:
    tree: Tree = {}
    for key, value in flat.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merge(tree, value)
    return tree


def check(settings_class: type[S], tree: Tree) -> S:
    """Builds the settings, or reports every wrong key and value at once."""
    try:
        return settings_class.model_validate(tree)
    except ValidationError as error:
        reasons: dict[str, list[str]] = {}
        for detail in error.errors():
            subject, reason = _explain(settings_class, tree, detail)
            if reason not in reasons.setdefault(subject, []):
                reasons[subject].append(reason)
        lines = [f"{subject}{', or '.join(texts)}" for subject, texts in reasons.items()]
        raise UserError(
            f"these settings cannot be used\n{listing(lines)}\n"
            "`medloom recipes NAME` prints every setting of a recipe."
        ) from None


def _explain(
    settings_class: type[Settings], tree: Tree, detail: Mapping[str, Any]
) -> tuple[str, str]:
    # pydantic's path also names the members of unions; keep the parts that the user wrote.
    parts: list[str] = []
    value: Any = tree
    for part in detail["loc"]:
        in_dict = isinstance(value, dict) and part in value
        if in_dict or (isinstance(value, list) and part in range(len(value))):
            parts.append(str(part))
            value = value[part]
    key = ".".join(parts)
    if detail["type"] == "extra_forbidden":
        key = next(iter(flatten({key: value})), key)
        fields = _fields(settings_class)
        nearest = _nearest_keys(key, [*fields])
        # Another library's setting may take another kind of value, so ours is explained.
        meanings = (
            f"\n    {name}: {text}" for name in nearest if (text := fields[name].description)
        )
        hint = f" Did you mean {' or '.join(nearest)}?{''.join(meanings)}" if nearest else ""
        return key, f" is not a setting.{hint}"
    if detail["type"] == "model_type":
        first = next((name for name in _fields(settings_class) if name.startswith(f"{key}.")), key)
        return f"{key} is {value!r}, but ", f"should be a group of settings, such as {first}"
    if detail["type"] == "missing":
        last = detail["loc"][-1]
        return f"{key} ", f"needs `{last}`" if isinstance(last, str) else "has too few values"
    if detail["type"] == "value_error":
        return f"{key}: " if key else "", str(detail["ctx"]["error"])
    return f"{key} is {value!r}, but ", detail["msg"].removeprefix("Input ")


def _nearest_keys(key: str, keys: Sequence[str]) -> list[str]:
    """Returns the settings that an unknown key probably means; none if it resembles none."""
    name = key.rpartition(".")[2].lower().replace("-", "_")
    by_common_name = {
        common: [ours for ours in candidates if ours in keys]
        for names, candidates in COMMON_NAMES.items()
        for common in names.split()
    }
    by_last_part: dict[str, list[str]] = defaultdict(list)
    for known in keys:
        by_last_part[known.rpartition(".")[2]].append(known)
    if name not in by_last_part:
        names = [*by_last_part, *by_common_name]
        name = next(iter(get_close_matches(name, names, n=1, cutoff=MIN_SIMILARITY)), "")
    if name in by_last_part:
        return get_close_matches(key, by_last_part[name], n=1, cutoff=0)
    return by_common_name.get(name, [])


@cache
def _fields(annotation: Any, prefix: str = "") -> dict[str, FieldInfo]:
    """Returns every field under a type, by its dotted key. `NAME` stands for a dictionary's key."""
    fields: dict[str, FieldInfo] = {}
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        for name, info in annotation.model_fields.items():
            inner: Any = info.annotation
            fields |= {prefix + name: info} | _fields(inner, f"{prefix}{name}.")
    for member in get_args(annotation):
        fields |= _fields(member, prefix + "NAME." * (get_origin(annotation) is dict))
    return fields
