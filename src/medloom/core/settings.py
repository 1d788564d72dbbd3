"""The base of all settings, and their checking."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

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

    def tree(self) -> Tree:
        return self.model_dump(mode="json")

    def changed(self: S, changes: Tree) -> S:
        """A copy with `changes` merged in, checked again."""
        return check(type(self), merge(self.tree(), changes))


def resolved(value: T | Auto) -> T:
    """A setting that planning has already settled."""
    assert value != "auto", "an `auto` setting was used before it was resolved"
    return value


def merge(base: Tree, *layers: Tree) -> Tree:
    """Nested dictionaries joined key by key; the later layer wins."""
    merged = dict(base)
    for layer in layers:
        for key, value in layer.items():
            nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge(merged[key], value) if nested else value
    return merged


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: Tree = {}
    for key, value in tree.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def unflatten(flat: Mapping[str, Any]) -> Tree:
    tree: Tree = {}
    for key, value in flat.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merge(tree, value)
    return tree


def check(kind: type[S], tree: Tree) -> S:
    """Build settings, or report every wrong key and value at once."""
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        reasons: dict[str, list[str]] = {}
        for fault in error.errors():
            subject, reason = _explain(kind, tree, fault)
            if reason not in reasons.setdefault(subject, []):
                reasons[subject].append(reason)
        lines = [f"{subject}{', or '.join(why)}" for subject, why in reasons.items()]
        raise UserError(
            f"these settings cannot be used\n{listing(lines)}\n"
            "`medloom recipes NAME` prints every setting of a recipe."
        ) from None


def _explain(kind: type[Settings], tree: Tree, fault: Mapping[str, Any]) -> tuple[str, str]:
    # pydantic's path also names the members of unions; keep the parts that the user wrote.
    parts: list[str] = []
    value: Any = tree
    for part in fault["loc"]:
        in_dict = isinstance(value, dict) and part in value
        if in_dict or (isinstance(value, list) and part in range(len(value))):
            parts.append(str(part))
            value = value[part]
    key = ".".join(parts)
    if fault["type"] == "extra_forbidden":
        key = next(iter(flatten({key: value})), key)
        return key, f" is not a setting. Did you mean {_nearest_key(kind, key)}?"
    if fault["type"] == "missing":
        last = fault["loc"][-1]
        return f"{key} ", f"needs `{last}`" if isinstance(last, str) else "has too few values"
    if fault["type"] == "value_error":
        return f"{key}: " if key else "", str(fault["ctx"]["error"])
    return f"{key} is {value!r}, but ", fault["msg"].removeprefix("Input ")


def _nearest_key(kind: type[Settings], key: str) -> str:
    keys = _keys(kind)
    last = key.rpartition(".")[2]
    elsewhere = [other for other in keys if other.rpartition(".")[2] == last]
    return get_close_matches(key, elsewhere or keys, n=1, cutoff=0)[0]


def _keys(annotation: Any, prefix: str = "") -> list[str]:
    """Every dotted key under a type."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return [
            key
            for name, field in annotation.model_fields.items()
            for key in (prefix + name, *_keys(field.annotation, f"{prefix}{name}."))
        ]
    if get_origin(annotation) is dict:
        prefix += "NAME."
    return [key for member in get_args(annotation) for key in _keys(member, prefix)]
