"""Preprocessing for 2D segmentation, which takes an image as a volume of one very thick slice.

nnU-Net's rules for anisotropic scans then give a 2D network and 2D augmentation.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from medloom.core.errors import counted
from medloom.core.results import sides
from medloom.core.settings import Tree, resolved
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase
from medloom.data.in_memory import image_in_memory
from medloom.data.preprocessing.base import Cases
from medloom.data.preprocessing.resample import Resample
from medloom.data.reading import LoadedCase, image_as_volume
from medloom.io.formats import itk
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array


class Resample2d(Resample):
    name, spatial_dims = "resample_2d", 2

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        width, height, _ = self.patch_size
        self.input_shape = height, width

    @classmethod
    def harmonise(cls, train: Cases, val: Cases, init: ModelInfo | None) -> tuple[Cases, Cases]:
        """Gives all images the channels of `init`, or else colour if any training image has it."""
        channels = init.modalities[0] if init else max((c.stats.modalities for c in train), key=len)

        def converted(checked: CheckedCase) -> CheckedCase:
            case, stats = checked.case, checked.stats
            return CheckedCase(
                replace(case, modalities=channels), replace(stats, modalities=channels)
            )

        return [*map(converted, train)], [*map(converted, val)]

    def with_modality(self, case: Case, modality: str | None = None) -> Case:
        return replace(case, modalities=self.info.modalities[0])

    def from_memory(
        self, image: Any, modality: str | None, affine: ArrayLike | None
    ) -> tuple[Case, LoadedCase]:
        case, loaded = image_in_memory(image, self.info.modalities[0])
        return case, image_as_volume(case, loaded)

    def label_map_like(self, image: Any, label_map: Array, scan: LoadedCase) -> Any:
        if itk.is_image(image):
            return super().label_map_like(image, label_map, scan)
        return scan.in_original_orientation(label_map)[..., 0].T

    def summary(self) -> dict[str, str]:
        first, *_ = self.settings.modalities.values()
        factor = resolved(first.spacing_mm)[0]
        downsampled = f", downsampled {factor:.3g} times" if factor != 1 else ""
        return {
            "images": counted(self.channels, "channel") + downsampled,
            "patch size": sides(self.patch_size[:2]),
        }

    def describe(self, input_shape: Sequence[int]) -> Tree:
        description = super().describe(input_shape)
        description["steps"][0] = "The axes are (batch, channel, y, x), and a spacing is in pixels."
        return description
