"""A folder of scans, with masks of the same names in a folder beside it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.core.errors import counted
from medloom.data.cases import UNKNOWN, Case, Found, Problem, Source, split_channel
from medloom.data.labels import read_label_names
from medloom.data.splits import split_name
from medloom.io import nifti
from medloom.io.files import UnusableFile, shown
from medloom.io.mask_folder import holds_predictions
from medloom.io.pictures import is_picture

IMAGE_FOLDERS = re.compile(r"(images?|imgs?|scans?|volumes?)(tr|ts|val?)?", re.IGNORECASE)
MASK_FOLDERS = re.compile(r"(labels?|masks?|segs?|segmentations?)(tr|ts|val?)?", re.IGNORECASE)
MASK_NAMES = re.compile(r"(.*[_.-])?(mask|seg|segmentation|labels?|gt)", re.IGNORECASE)
BIDS_SUBJECT = re.compile(r"\bsub-[a-zA-Z0-9]+")
OTHER_FORMATS = (".dcm", ".mha", ".mhd", ".nrrd", ".nhdr")


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


def _files(folder: Path) -> list[Path]:
    """Every file under a folder, through links too, in a fixed order."""
    files: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        # Predictions that were written among the data are neither scans nor true masks.
        folders[:] = sorted(
            name for name in folders if not (is_litter(name) or holds_predictions(real / name))
        )
        files += (Path(parent, name) for name in names if not is_litter(name))
    return sorted(files)


def nifti_files(folder: Path) -> list[Path]:
    return list(filter(nifti.is_nifti, _files(folder)))


def read_folder(folder: Path, channels: int | None = None) -> Found:
    everything = _files(folder)
    # A folder's DICOM files may be the slices of a volume, so they count only where they are named.
    usable = [path for path in everything if path.suffix.lower() not in OTHER_FORMATS]
    volumes, pictures = (
        _read_files(list(filter(is_kind, usable)), folder, channels)
        for is_kind in (nifti.is_nifti, is_picture)
    )
    found = Found(volumes.cases + pictures.cases, volumes.problems + pictures.problems)
    others = [path for path in everything if path.suffix.lower() in OTHER_FORMATS]
    if found.cases and others:
        message = f"is no NIfTI or picture; {counted(len(others), 'such file')} left out."
        found.problems.append(Problem(others[0], "warning", message))
    return found


def _read_files(files: Sequence[Path], folder: Path, channels: int | None) -> Found:
    masks = _masks(files, folder)
    strays = {path for path in files if MASK_NAMES.fullmatch(nifti.stem(path))}
    mask_files = set(masks.values()) | (strays if len(strays) < len(files) else set())
    scans = [path for path in files if path not in mask_files]
    classes = _classes_by_folder(scans, folder)
    labels = read_label_names(folder, *sorted({path.parent for path in mask_files}))
    source = Source(folder, labels, classes=tuple(sorted({*classes.values()})))
    found = group_channels(scans, source, channels)
    for index, case in enumerate(found.cases):
        named = case.images[0].with_name(f"{case.name}.nii")
        parents = named.relative_to(folder).parts[:-1]
        found.cases[index] = replace(
            case,
            patient=patient_by_path(parents, case.name),
            mask=masks.get(_pairing(named, folder, IMAGE_FOLDERS))
            or masks.get(_pairing(case.images[0], folder, IMAGE_FOLDERS)),
            split=next(filter(None, map(_split_of_folder, parents)), None),
            marks={classes[case.images[0]]: 1} if case.images[0] in classes else None,
        )
    for path in sorted(mask_files - {case.mask for case in found.cases}):
        message = "seems to be a mask, but `images` has no scan of its name. It is left out."
        found.problems.append(Problem(path, "warning", message))
    return found


def _classes_by_folder(scans: Sequence[Path], root: Path) -> dict[Path, str]:
    """The first folders that tell scans apart. Those of splits and patients are no classes."""
    folders = {
        path: own
        for path in scans
        if (own := _own_folders(path.relative_to(root).parts[:-1]))
        and not BIDS_SUBJECT.match(own[0])
    }
    depths = range(min(map(len, folders.values()), default=1))
    depth = next((n for n in depths if len({own[n] for own in folders.values()}) > 1), depths[-1])
    return {path: own[depth] for path, own in folders.items()}


def _own_folders(parents: Sequence[str]) -> list[str]:
    return [part for part in parents if not (split_name(part) or IMAGE_FOLDERS.fullmatch(part))]


def _masks(files: Sequence[Path], folder: Path) -> dict[tuple[str, ...] | None, Path]:
    masks: dict[tuple[str, ...] | None, Path] = {}
    for path in files:
        key = _pairing(path, folder, MASK_FOLDERS)
        if key and (other := masks.setdefault(key, path)) != path:
            raise UnusableFile(
                path, f"and {shown(other)} are masks of one scan. Move one, or give a table."
            )
    return masks if len(masks) < len(files) else {}  # with no scans beside them, they are the scans


def _split_of_folder(name: str) -> str | None:
    """`imagesTr` names none: as in nnU-Net, it holds the validation cases too."""
    held_out = {"ts": "test", "va": "val", "val": "val"}
    images = IMAGE_FOLDERS.fullmatch(name)
    return held_out.get((images[2] or "").lower()) if images else split_name(name)


def _pairing(path: Path, root: Path, kind: re.Pattern[str]) -> tuple[str, ...] | None:
    """What a scan and its mask have in common: the path, but for the folder that tells which."""
    parents = path.relative_to(root).parts[:-1]
    blanked = tuple("" if kind.fullmatch(part) else part for part in parents)
    return (*blanked, nifti.stem(path)) if "" in blanked else None


def patient_by_path(parents: Sequence[str], name: str) -> str:
    """For a scan whose patient is not named: alike in a folder and in a table of that folder."""
    path = "/".join([*_own_folders(parents), name])
    bids_subject = BIDS_SUBJECT.search(path)
    return bids_subject[0] if bids_subject else path


def group_channels(files: Sequence[Path], source: Source, channels: int | None) -> Found:
    """Cases from files, of which `NAME_0000`, `NAME_0001`, ... may be the channels of one."""
    numbered: dict[Path, dict[int, Path]] = defaultdict(dict)
    for path in files:
        name, channel = split_channel(path)
        if channel is not None:
            numbered[path.parent / name][channel] = path
    channels = channels or _count_channels(list(numbered.values()))
    found = Found()
    for path in files:
        name, channel = split_channel(path)
        siblings = numbered.get(path.parent / name, {})
        if channel is None or (channels == 1 and set(siblings) != {0}):
            name, images = nifti.stem(path), [path]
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
    size, names = next(iter(sizes.most_common(1)), (1, 0))
    return size if names > max(1, len(groups) / 2) else 1
