"""What a network must offer for its masks to be predicted."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class Segmenter(nn.Module, ABC):
    """Features on the input's grid, then a head that is linear in each voxel's features.

    Because the head is linear, windows can be blended and resampled before it, so that the
    memory of a prediction does not grow with the number of classes.
    """

    heads: nn.ModuleList
    """`Pointwise` layers, one for each supervised scale; the first gives the result."""

    @abstractmethod
    def decode(self, volumes: Tensor) -> list[Tensor]:
        """The decoder's features of (B, C, X, Y, Z) volumes, fine to coarse."""

    def logits_by_scale(self, volumes: Tensor) -> list[Tensor]:
        return [head(x) for head, x in zip(self.heads, self.decode(volumes), strict=False)]

    def forward(self, volumes: Tensor) -> Tensor:
        """Logits, (B, classes, X, Y, Z); class 0 is the background."""
        return self.heads[0](self.decode(volumes)[0])
