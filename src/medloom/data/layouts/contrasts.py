"""Makes one case of several files whose names differ in a channel, such as an MR contrast."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source, named_modality
from medloom.data.layouts.contents import left_out
from medloom.data.layouts.mask_files import scans_named_by
from medloom.data.layouts.paths import PATIENT_NAMES
from medloom.data.layouts.pattern import Fields
from medloom.io import names
from medloom.io.files import pretty_path

_LAST_WORD = re.compile(r"(?:(?P<case>.*?)[_. -]+)?(?P<channel>[^\W\d_][^\W_]*)")
SEPARATORS = "_. -"


def cases_of_channels(
    files: Mapping[Path, Fields], source: Source, channels: Sequence[str] = ()
) -> Discovered:
    """The files whose fields differ only in `channel` form a case.

    Every case needs the `channels`, which by default are those that at least half of them have.
    """
    groups: dict[object, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path, fields in files.items():
        key = tuple(value for name, value in fields.items() if name != "channel")
        groups[key][fields["channel"].lower()].append(path)
    needed = [name.lower() for name in channels] or _common_channels(groups.values())
    modalities = tuple(named_modality(name) or UNKNOWN for name in needed)
    result = Discovered()
    for group in groups.values():
        first = next(iter(group.values()))[0]
        name = _case_name(first, files[first])
        if missing := [channel for channel in needed if channel not in group]:
            place = first.parent if first.parent.name == name else first
            message = (
                f"is of the case {name}, which lacks the channel {missing[0]} that others have. "
                f"Add it, or choose the channels with a pattern: {{channel:{'|'.join(group)}}}."
            )
            result.problems.append(Problem(place, "error", message))
        elif twice := next((group[channel] for channel in needed if group[channel][1:]), None):
            message = (
                f"and {pretty_path(twice[1])} are the same channel of one case. Move one, or "
                "tell their cases apart with a further field in a pattern."
            )
            result.problems.append(Problem(twice[0], "error", message))
        else:
            images = tuple(group[channel][0] for channel in needed)
            named = tuple(needed) if len(needed) > 1 else ()
            result.cases.append(Case(source, images, modalities, name, name, channel_names=named))
    extra = (path for path, fields in files.items() if fields["channel"].lower() not in needed)
    result.problems += left_out(extra, "is a channel that most cases lack, and is left out.")
    return result


def _common_channels(groups: Collection[Collection[str]]) -> list[str]:
    counts = Counter(channel for group in groups for channel in group)
    return sorted(name for name in counts if 2 * counts[name] >= len(groups)) or sorted(counts)


def _case_name(path: Path, fields: Fields) -> str:
    """Returns the file's name without its channel or, if nothing else is in it, its folder's."""
    start, channel, end = names.stem(path).rpartition(fields["channel"])
    name = (start.rstrip(SEPARATORS) + end).strip(SEPARATORS) if channel else end
    if fields.get("case", "") not in name:
        return fields["case"]
    return name or path.parent.name


def contrasts_among(
    volumes: Sequence[Path], masks: Collection[Path], channels: int | None
) -> dict[Path, Fields]:
    """Returns the files' fields if they follow `{folder}/{case}_{channel}`, as BraTS's do.

    Several contrasts of a patient may as well be separate scans. They are channels if a model needs
    several, if their masks belong to no single contrast, or if each case has a folder to itself.
    """
    files, groups = {}, defaultdict(set)
    for path in volumes if channels != 1 else ():
        if match := _LAST_WORD.fullmatch(names.stem(path)):
            files[path] = {"folder": str(path.parent)} | match.groupdict("")
            groups[path.parent, files[path]["case"]].add(match["channel"].lower())
    common = _common_channels(groups.values())
    is_grouped = 2 * sum(len(group) > 1 for group in groups.values()) > len(groups)
    if not (is_grouped and len(common) > 1 and any(map(named_modality, common))):
        return {}
    if not scans_named_by(masks).isdisjoint(map(names.stem, files)):
        return {}
    folders = {folder for folder, _ in groups}
    is_bids = any(case.startswith("sub-") and PATIENT_NAMES.match(case) for _, case in groups)
    has_case_folders = len(folders) == len(groups) > 1 and not is_bids
    return files if channels or masks or has_case_folders else {}
