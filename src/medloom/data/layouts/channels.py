"""Groups and orders the channels of a scan, named as in nnU-Net: `NAME_0000`, `NAME_0001`, ..."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source, split_channel
from medloom.io import names
from medloom.io.files import UnusableFile


def channel_files(path: Path, channels: int) -> Sequence[Path]:
    """Returns the files of all channels of a case, given the file of one."""
    name, channel = split_channel(path)
    if channels == 1 or channel is None:
        return [path]
    suffix = path.name.removeprefix(names.stem(path))
    files = (path.with_name(f"{name}_{number:04d}{suffix}") for number in range(channels))
    return sorted({path, *filter(Path.exists, files)})


def image_cases(files: Sequence[Path], source: Source) -> Discovered:
    """Makes a case of each 2D image. `_0000` is a channel suffix only if every name has it."""
    stems = [*map(names.stem, files)]
    if all(stem[1:].endswith("_0000") for stem in stems):
        stems = [stem.removesuffix("_0000") for stem in stems]
    pairs = zip(files, stems, strict=True)
    return Discovered(
        [Case(source, (path,), (UNKNOWN,), name, patient=name) for path, name in pairs]
    )


def group_channels(files: Sequence[Path], source: Source, channels: int | None) -> Discovered:
    """Makes cases from files, grouping `NAME_0000`, `NAME_0001`, ... as the channels of one."""
    numbered: dict[Path, dict[int, Path]] = defaultdict(dict)
    for path in files:
        name, channel = split_channel(path)
        if channel is not None:
            numbered[path.parent / name][channel] = path
    channels = channels or _count_channels(list(numbered.values()))
    result = Discovered()
    for path in files:
        name, channel = split_channel(path)
        siblings = numbered.get(path.parent / name, {})
        if channel is None or (channels == 1 and set(siblings) != {0}):
            name, images = names.stem(path), [path]
        elif channel != min(siblings):
            continue
        elif set(siblings) == set(range(channels)):
            images = [siblings[number] for number in range(channels)]
        else:
            present = ", ".join(f"_{number:04d}" for number in sorted(siblings))
            message = f"needs _0000 to _{channels - 1:04d}, but has {present}. Give every channel."
            result.problems.append(Problem(path, "error", message))
            continue
        result.cases.append(Case(source, tuple(images), (UNKNOWN,) * channels, name, patient=name))
    return result


def _count_channels(groups: list[dict[int, Path]]) -> int:
    """The digits are channels if several names count equally far from 0000, else scan numbers."""
    sizes = Counter(len(group) for group in groups if set(group) == set(range(len(group))))
    size, frequency = next(iter(sizes.most_common(1)), (1, 0))
    return size if frequency > max(1, len(groups) / 2) else 1


def in_channel_order(case: Case, target: Sequence[str]) -> Case:
    """Reorders the case's channels to match `target`. Names that it lacks match by position."""
    current = case.channel_names
    if all(current.index(name) == index for index, name in enumerate(target) if name in current):
        return case
    if sorted(current) != sorted(target) or len(case.images) != len(current):
        raise UnusableFile(
            case.images[0],
            f"has the channels {', '.join(current)}, where {', '.join(target)} are needed. "
            "Give those, in that order.",
        )
    order = [current.index(name) for name in target]
    return replace(
        case,
        images=tuple(case.images[index] for index in order),
        modalities=tuple(case.modalities[index] for index in order),
        channel_names=tuple(target),
    )


def renamed_channels_warning(cases: Sequence[Case], target: Sequence[str]) -> list[Problem]:
    """Warns if named channels could be matched only by their position."""
    for case in cases:
        given = case.channel_names
        if len(given) == len(target) > 1 and given != tuple(target) and not given[0].isdecimal():
            message = (
                f"has the channels {', '.join(given)}, which are taken as {', '.join(target)}. "
                "A table or a pattern with {channel:a|b} can give another order."
            )
            return [Problem(case.images[0], "warning", message)]
    return []


def distinct_channel_names(names: Sequence[str]) -> tuple[str, ...]:
    """Returns the normalised names, or nothing unless there are several and all are distinct."""
    keys = tuple(name.strip().lower() for name in names)
    return keys if len(set(keys)) == len(keys) > 1 else ()
