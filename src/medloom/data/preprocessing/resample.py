"""Preprocessing for patch-based networks: resampling to a spacing, and intensity normalisation."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from medloom.core.console import note, warn
from medloom.core.errors import UserError, counted, did_you_mean
from medloom.core.results import format_size
from medloom.core.settings import Shape, Tree, check, merge, resolved
from medloom.data.cases import UNKNOWN, Case, Problem, modality_name
from medloom.data.checks import CheckedCase
from medloom.data.in_memory import (
    as_type_of,
    channels_of,
    image_in_memory,
    is_path,
    scan_of,
    volume_case,
)
from medloom.data.preprocessing.base import Cached, Cases, Preprocessor, ScanInput
from medloom.data.preprocessing.fingerprint import fit_image_pixels, fit_preprocessing
from medloom.data.preprocessing.protocols import fit_protocols
from medloom.data.preprocessing.resize import fit_images
from medloom.data.preprocessing.volumes import (
    CLIPPED_HU,
    CLIPPED_PERCENTILES,
    cache_volumes,
    preprocess_volume,
)
from medloom.data.reading import LoadedCase, assemble_case, image_as_volume, load_case
from medloom.data.settings import (
    AugmentSettings,
    ImageSettings,
    IntensityWindow,
    PreprocessingSettings,
    channel_keys,
)
from medloom.data.units import hounsfield_warnings
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats import itk
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import THICK_SLICE_RATIO, Array, left_right_axis


class Resample(Preprocessor[LoadedCase]):
    name, spatial_dims, settings_keys = "resample", 3, ("preparation", "crop")
    training_keys = ("augment", "crop_voxels", "crops_per_scan")
    has_protocols = False

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        self.settings = check(PreprocessingSettings, info.settings["preparation"])
        self.parameters = info.settings["preparation"]["modalities"]
        self.patch_size: Shape = tuple(info.settings["crop"])
        self.input_shape = self.patch_size
        self.left_right_axis = left_right_axis(info.orientation)

    @classmethod
    def harmonise(cls, train: Cases, val: Cases, init: ModelInfo | None) -> tuple[Cases, Cases]:
        seen = {checked.stats.modalities for checked in train}
        for checked in (*train, *val):
            cls._check_channels(checked, train[0], seen)
        if guessed := Counter(
            checked.stats.modalities[0]
            for checked in train
            if checked.stats.modalities != checked.case.modalities
        ):
            counts = " and ".join(
                f"{counted(count, 'training scan')} as {modality.upper()}"
                for modality, count in guessed.items()
            )
            note(
                f"The data names no modality. By their intensities, medloom takes {counts}. "
                "--set data.modality=NAME overrides that."
            )
        return train, val

    @classmethod
    def _check_channels(
        cls, checked: CheckedCase, first: CheckedCase, seen: set[tuple[str, ...]]
    ) -> None:
        path, modalities = pretty_path(checked.case.images[0]), checked.stats.modalities
        if len(modalities) != len(first.stats.modalities):
            raise UserError(
                f"{path} has {counted(len(modalities), 'channel')}, but "
                f"{pretty_path(first.case.images[0])} has {len(first.stats.modalities)}. "
                "Give every case the same channels."
            )
        if modalities not in seen:
            raise unseen_modality(checked)

    @classmethod
    def fit(cls, config: Tree, train: Cases) -> Tree:
        requested = check(PreprocessingSettings, config["preparation"])
        if cls.spatial_dims == 3 and (requested.image_pixels or requested.white):
            raise UserError("preparation.image_pixels and preparation.white are for 2D images.")
        if requested.protocols and not cls.has_protocols:
            raise UserError("preparation.protocols is for SAT, which learns many data sets.")
        fitted = fit_preprocessing(requested, train)
        if requested.protocols == "auto":
            protocols = fit_protocols(requested, train, resolved(fitted.slice_axis))
            fitted = fitted.model_copy(update={"protocols": protocols})
        for name in sorted(requested.modalities.keys() - fitted.modalities.keys()):
            note(f"No training scan is {name}, so the preprocessing for {name} is not used.")
        return {"preparation": fitted.tree()}

    @classmethod
    def cache(cls, config: Tree, cases: Cases, augmented: bool) -> Sequence[Cached]:
        return cache_volumes(cases, check(PreprocessingSettings, config["preparation"]))

    @classmethod
    def model_fields(cls, config: Tree, train: Cases) -> Tree:
        augment = check(AugmentSettings, config["augment"])
        flips = augment.flip_by_axis(config["data"]["orientation"])
        return {
            "modalities": sorted({checked.stats.modalities for checked in train}),
            "channel_names": max((c.case.channel_names for c in train), key=len, default=()),
            "flipped_axes": np.flatnonzero(flips).tolist(),
        }

    @classmethod
    def samples_per_case(cls, config: Tree) -> int:
        return config["crops_per_scan"]

    def inherited_settings(self) -> Tree:
        # A model whose CT channels share a window passes that on for each of them.
        shared = {
            key: self.parameters["ct"]
            for kind in self.info.modalities
            for key in channel_keys(["ct"] * kind.count("ct"))
            if isinstance(self.settings.modalities["ct"].intensity, IntensityWindow)
        }
        modalities = shared | self.parameters
        return {
            "preparation": {"modalities": modalities, "slice_axis": self.settings.slice_axis},
            "data": {"orientation": self.info.orientation},
        }

    def with_modality(self, case: Case, modality: str | None = None) -> Case:
        if modality:
            known = {modalities[0]: modalities for modalities in self.info.modalities}
            if modality_name(modality) not in known:
                raise UserError(
                    f"the model was not trained on {modality}. {did_you_mean(modality, known)}"
                )
            return replace(case, modalities=known[modality_name(modality)])
        if len(case.modalities) == self.channels:
            return case
        if len(case.modalities) > 1:
            raise UnusableFile(
                case.images[0],
                f"has {counted(len(case.modalities), 'channel')}, but the model takes "
                f"{self.channels}. Give it those it was trained on.",
            )
        return replace(case, modalities=(UNKNOWN,) * self.channels)

    def load(self, case: Case) -> LoadedCase:
        return load_case(replace(case, dicom_intensities=self.info.dicom_intensities))

    def from_memory(
        self, image: Any, modality: str | None, affine: ArrayLike | None
    ) -> tuple[Case, LoadedCase]:
        parts = channels_of(image)
        if len(parts) not in (1, self.channels):
            raise UserError(
                "a list holds the channels of one scan, "
                f"and the model takes {self.channels}. Call predict once for each scan."
            )
        case = replace(volume_case(parts, self.channels), orientation=self.info.orientation)
        case = self.with_modality(case, modality)
        if is_path(parts[0]):
            return case, self.load(case)
        scans = [scan_of(part, self.channels // len(parts), affine) for part in parts]
        return case, assemble_case(case, scans)

    def label_map_like(self, image: Any, label_map: Array, scan: LoadedCase) -> Any:
        """Returns a label map on the original grid, as the same kind of object as `image`."""
        stored = scan.in_original_orientation(label_map)
        return as_type_of(channels_of(image)[0], stored, scan.scans[0])

    def __call__(self, case: Case, loaded: LoadedCase) -> ScanInput:
        modalities = self._trained_modalities(case, loaded)
        loaded = self._with_slices_in_place(case, loaded)
        volume = preprocess_volume(loaded.image, modalities, self.settings, case.images[0])
        problems = [*loaded.warnings]
        if modalities != case.modalities:  # loading has checked only what the case declares
            problems += hounsfield_warnings(loaded.image.voxels, modalities, case.images)
        return ScanInput(case, volume.voxels, [*dict.fromkeys(problems)], volume.affine, loaded)

    def _with_slices_in_place(self, case: Case, loaded: LoadedCase) -> LoadedCase:
        if (axis := resolved(self.settings.slice_axis)) is None:
            return loaded
        reoriented = loaded.with_slices_along(axis, case.orientation)
        before, after = (scan.image.affine[:3, axis] for scan in (loaded, reoriented))
        if np.allclose(before, after) or self.info.settings.get("find_orientation"):
            return reoriented
        message = (
            f"has thick slices in another plane, and was reoriented to stack them along "
            f"axis {axis}. Check the result, unless the model was trained on such scans."
        )
        problem = Problem(case.images[0], "warning", message)
        return replace(reoriented, warnings=(*reoriented.warnings, problem))

    def _trained_modalities(self, case: Case, loaded: LoadedCase) -> tuple[str, ...]:
        """Returns the training modalities whose preprocessing the scan gets."""
        known, path = self.info.modalities, case.images[0]
        if case.modalities in known:
            return case.modalities
        # Intensities only distinguish CT from other modalities.
        is_ct = [modality == "ct" for modality in loaded.modalities]
        matching = [kind for kind in known if [modality == "ct" for modality in kind] == is_ct]
        if not matching and any(is_ct):  # nnU-Net's data sets also declare SUV as CT
            matching = [kind for kind in known if {*kind} == {"ct"}]
        likely, trained = "+".join(loaded.modalities), " or ".join(map("+".join, known))
        if len(matching or known) > 1:
            raise UnusableFile(path, f"could be {trained}. Say which: --set data.modality=NAME.")
        if not matching:
            warn(
                f"{pretty_path(path)} seems to be {likely}, but the model was trained on {trained}."
            )
        return (matching or known)[0]

    def pool(
        self, encode: Callable[[Tensor], Tensor], arrays: Sequence[Array], like: Tensor
    ) -> Iterator[Tensor]:
        """Averages over the fewest patches that cover a volume, which bounds the memory."""
        for voxels in arrays:
            starts = (
                np.linspace(0, max(side - patch, 0), math.ceil(side / patch)).round().astype(int)
                for side, patch in zip(voxels.shape[1:], self.patch_size, strict=True)
            )
            vectors = []
            for start in product(*starts):
                box = map(slice, start, np.add(start, self.patch_size))
                patch = torch.tensor(voxels[: self.channels, *box]).to(like)
                vectors.append(encode(pad_centred(patch, self.patch_size)[None]).to(like.dtype))
            yield torch.cat(vectors).mean(0).cpu()

    def _intensities(self, modality: str) -> str:
        if isinstance(intensity := self.settings.modalities[modality].intensity, IntensityWindow):
            return f"clipped to {intensity.low:g}..{intensity.high:g}"
        return f"each scan {'clipped and ' * (intensity == 'clipped')}z-score normalised"

    def summary(self) -> dict[str, str]:
        lines = {
            name: f"{format_size(resolved(modality.spacing_mm))} mm, {self._intensities(name)}"
            for name, modality in self.settings.modalities.items()
        }
        if (axis := self.settings.slice_axis) is not None:
            lines["thick slices"] = f"stacked along axis {axis}, whatever a scan's tilt"
        return lines | {"patch size": format_size(self.patch_size)}

    def describe(self, input_shape: Sequence[int]) -> Tree:
        trim = (
            "For `zscore`, crop to the bounding box of the voxels that are not 0. Otherwise crop "
            "after resampling, to the voxels above the window's `low`, or above 0 for `clipped`."
        )
        tilt = (
            f"If a scan's spacing along one axis is at least {THICK_SLICE_RATIO} times that along "
            f"the others, make it spatial axis {self.settings.slice_axis}, by the smallest turn."
        )
        steps = [
            "Reorient the axes to `orientation`; they are (batch, channel, x, y, z).",
            *[tilt] * (self.settings.slice_axis is not None),
            *[trim] * self.settings.trim,
            "Resample linearly to the `spacing_mm` of the scan's modality, or of its first "
            "channel's, keeping voxel 0 in place.",
            "Normalise each channel as its modality says, or a second one as `ct_2` says, if any.",
            "Run sliding-window inference with the patch size `window`, and pad a smaller scan "
            "with zeros.",
        ]
        modalities = {
            name: modality.tree() | {"normalise": _normalisation(modality.intensity, name)}
            for name, modality in self.settings.modalities.items()
        }
        geometry = {"orientation": self.info.orientation, "window": input_shape}
        return {"steps": steps, **geometry, "modalities": modalities}


def pad_centred(volume: Tensor, size: Sequence[int]) -> Tensor:
    """Pads a (C, X, Y, Z) volume with zeros on both sides, to at least `size`."""
    gaps = [max(target - side, 0) for target, side in zip(size, volume.shape[1:], strict=True)]
    pads = [pad for gap in gaps[::-1] for pad in (gap // 2, gap - gap // 2)]
    return F.pad(volume, pads) if any(gaps) else volume


def unseen_modality(checked: CheckedCase) -> UserError:
    return UserError(
        f"{pretty_path(checked.case.images[0])} is for validation and is "
        f"{'+'.join(checked.stats.modalities)}, which no training scan is. "
        "Correct its modality (--set data.modality=NAME), or move it to another split."
    )


def _normalisation(intensity: IntensityWindow | str, modality: str) -> str:
    if isinstance(intensity, IntensityWindow):
        return "Clip to `low` and `high`, subtract `mean`, and divide by `std`."
    bounds = f"{CLIPPED_HU} HU" if modality == "ct" else f"the percentiles {CLIPPED_PERCENTILES}"
    clipping = f"Clip to {bounds}. " if intensity == "clipped" else ""
    return f"{clipping}Subtract the scan's mean, and divide by its standard deviation."


class Resample2d(Resample):
    """Treats a 2D image as a volume of one very thick slice, for 2D segmentation.

    nnU-Net's rules for anisotropic scans then give a 2D network and 2D augmentation.
    """

    name, spatial_dims = "resample_2d", 2

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        width, height, _ = self.patch_size
        self.input_shape = height, width

    @classmethod
    def harmonise(cls, train: Cases, val: Cases, init: ModelInfo | None) -> tuple[Cases, Cases]:
        """Gives all images the channels of `init`, or else colour if any training image has it."""
        channels = init.modalities[0] if init else max((c.stats.modalities for c in train), key=len)
        return cls._converted(train, channels), cls._converted(val, channels)

    @classmethod
    def matching(cls, cases: Cases, train: Cases) -> Cases:
        return cls._converted(cases, train[0].stats.modalities)

    @staticmethod
    def _converted(cases: Cases, channels: tuple[str, ...]) -> Cases:
        return [
            CheckedCase(replace(c.case, modalities=channels), replace(c.stats, modalities=channels))
            for c in cases
        ]

    @classmethod
    def fit(cls, config: Tree, train: Cases) -> Tree:
        settings = check(PreprocessingSettings, config["preparation"])
        stats, changes = [checked.stats for checked in train], Tree()
        if settings.image_pixels == "auto":
            spacings = (channel.spacing_mm for channel in settings.modalities.values())
            has_spacing = settings.spacing_mm or any(spacing != "auto" for spacing in spacings)
            pixels = fit_image_pixels(train, settings)
            settings = settings.changed({"image_pixels": None if has_spacing else pixels})
        if settings.image_pixels:
            changes["spacing_mm"] = (1, 1, 1)
        if config["images"]["mean"] != "auto" and not settings.modalities:
            # A pretrained encoder has its own normalisation.
            images = check(ImageSettings, config["images"] | {"channels": len(stats[0].modalities)})
            images = fit_images(images, stats)
            channels = zip(stats[0].modalities, images.mean, images.std, strict=True)
            changes["white"] = images.white
            changes["modalities"] = {
                name: {"intensity": {"low": 0, "high": 1, "mean": mean, "std": std}}
                for name, mean, std in channels
            }
        fitted = super().fit(config | {"preparation": settings.changed(changes).tree()}, train)
        return merge(fitted, {"preparation": {"spacing_mm": settings.spacing_mm}})

    def inherited_settings(self) -> Tree:
        scaling = self.settings.model_dump(include={"image_pixels", "white"})
        return merge(super().inherited_settings(), {"preparation": scaling})

    def with_modality(self, case: Case, modality: str | None = None) -> Case:
        return replace(case, modalities=self.info.modalities[0])

    def from_memory(
        self, image: Any, modality: str | None, affine: ArrayLike | None
    ) -> tuple[Case, LoadedCase]:
        case, loaded = image_in_memory(image, self.info)
        return case, image_as_volume(case, loaded)

    def label_map_like(self, image: Any, label_map: Array, scan: LoadedCase) -> Any:
        if itk.is_image(image):
            return super().label_map_like(image, label_map, scan)
        return scan.in_original_orientation(label_map)[..., 0].T

    def summary(self) -> dict[str, str]:
        first, *_ = self.settings.modalities.values()
        factor = resolved(first.spacing_mm)[0]
        downsampled = f", downsampled {factor:.3g} times" if factor != 1 else ""
        pixels = self.settings.image_pixels
        resized = f", each resized to {pixels:,} pixels" if pixels else downsampled
        return {
            "images": counted(self.channels, "channel") + resized,
            "patch size": format_size(self.patch_size[:2]),
        }

    def describe(self, input_shape: Sequence[int]) -> Tree:
        description = super().describe(input_shape)
        steps, settings = description["steps"], self.settings
        steps[0] = "The axes are (batch, channel, y, x), and a spacing is in pixels."
        if settings.image_pixels:
            steps[-3] = (
                "Resize the image to `image_pixels` pixels in all, keeping its aspect ratio, with "
                "Pillow's bilinear filter."
            )
        if settings.white:
            steps.insert(1, "Divide 8-bit values by 255, and deeper ones by `white`.")
        return description | settings.model_dump(include={"image_pixels", "white"})
