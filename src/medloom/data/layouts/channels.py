"""nnU-Net's way to name the channels of a scan: `NAME_0000`, `NAME_0001`, ..."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source, split_channel
from medloom.io import names
from medloom.io.files import UnusableFile


def channel_files(path: Path, channels: int) -> Sequence[Path]:
    """One channel's file stands for its whole case."""
    name, channel = split_channel(path)
    if channels == 1 or channel is None:
        return [path]
    suffix = path.name.removeprefix(names.stem(path))
    files = (path.with_name(f"{name}_{number:04d}{suffix}") for number in range(channels))
    return sorted({path, *filter(Path.exists, files)})


def image_cases(files: Sequence[Path], source: Source) -> Discovered:
    """A picture holds all its channels, so `_0000` is a channel only where every name has it."""
    stems = [*map(names.stem, files)]
    if all(own[1:].endswith("_0000") for own in stems):
        stems = [own.removesuffix("_0000") for own in stems]
    pairs = zip(files, stems, strict=True)
    return Discovered(
        [Case(source, (path,), (UNKNOWN,), name, patient=name) for path, name in pairs]
    )


def group_channels(files: Sequence[Path], source: Source, channels: int | None) -> Discovered:
    """Cases from files, of which `NAME_0000`, `NAME_0001`, ... may be the channels of one."""
    numbered: dict[Path, dict[int, Path]] = defaultdict(dict)
    for path in files:
        name, channel = split_channel(path)
        if channel is not None:
            numbered[path.parent / name][channel] = path
    channels = channels or _count_channels(list(numbered.values()))
    found = Discovered()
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
            found.problems.append(Problem(path, "error", message))
            continue
        found.cases.append(Case(source, tuple(images), (UNKNOWN,) * channels, name, patient=name))
    return found


def _count_channels(groups: list[dict[int, Path]]) -> int:
    """Several names that count alike from 0000 have channels; else the digits number scans."""
    sizes = Counter(len(group) for group in groups if set(group) == set(range(len(group))))
    size, alike = next(iter(sizes.most_common(1)), (1, 0))
    return size if alike > max(1, len(groups) / 2) else 1


def in_channel_order(case: Case, wanted: Sequence[str]) -> Case:
    """The case with its channels in the wanted order. Names that it lacks go by their place."""
    own = case.channel_names
    if all(own.index(name) == place for place, name in enumerate(wanted) if name in own):
        return case
    if sorted(own) != sorted(wanted) or len(case.images) != len(own):
        raise UnusableFile(
            case.images[0],
            f"has the channels {', '.join(own)}, where {', '.join(wanted)} are needed. "
            "Give those, in that order.",
        )
    order = [own.index(name) for name in wanted]
    return replace(
        case,
        images=tuple(case.images[place] for place in order),
        modalities=tuple(case.modalities[place] for place in order),
        channel_names=tuple(wanted),
    )


def telling_names(names: Sequence[str]) -> tuple[str, ...]:
    """The names in one spelling, or none if they do not tell several channels apart."""
    keys = tuple(name.strip().lower() for name in names)
    return keys if len(set(keys)) == len(keys) > 1 else ()
