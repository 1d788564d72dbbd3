"""A model's network as a graph of plain operators, for any batch size, and the check of a copy."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from medloom.commands.load import Model
from medloom.commands.open_model import OpenModel
from medloom.core.errors import UserError
from medloom.core.settings import resolved
from medloom.io.files import pretty_path
from medloom.io.volume import Array

TOLERANCE = 1e-3
"""Of a copy's largest difference, as a share of the largest output."""


class _Flat(nn.Module):
    """A 2D segmenter with the usual axes, (B, C, H, W)."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.mT[..., None])[..., 0].mT


def input_sides(model: OpenModel) -> tuple[int, ...]:
    if model.info.has_backbone:
        return (model.settings.images.size,) * 2
    window = model.settings.window.size if model.info.reads_terms else None
    x, y, z = window or resolved(model.settings.crop)
    return (y, x) if model.info.flat else (x, y, z)


class Graph:
    def __init__(self, model: OpenModel) -> None:
        self.model, network = model, Model(model).network
        self.network = (_Flat(network) if model.info.flat else network).eval().requires_grad_(False)
        batch = torch.export.Dim("batch")
        self.free_axes = [{0: batch}, {0: batch, 1: torch.export.Dim("prompts")}]
        self.free_axes = self.free_axes[: 1 + model.info.reads_terms]

    def inputs(self, batch: int) -> tuple[Tensor, ...]:
        """Random ones."""
        info, draws = self.model.info, torch.Generator().manual_seed(batch)
        shapes = [(batch, info.channels, *input_sides(self.model))]
        shapes += [(batch, batch + 1, self.model.settings.width)] if info.reads_terms else []
        return tuple(torch.randn(shape, generator=draws) for shape in shapes)

    def traced(self) -> torch.export.ExportedProgram:
        with torch.no_grad():
            return torch.export.export(self.network, self.inputs(2), dynamic_shapes=self.free_axes)

    @torch.no_grad()
    def outputs(self, inputs: Sequence[Tensor]) -> list[Array]:
        given = self.network(*inputs)
        return [own.numpy() for own in ([given] if isinstance(given, Tensor) else given)]

    def check(self, copy: Callable[[Sequence[Tensor]], Sequence[Array]], runner: str) -> float:
        """The largest difference, at other batch sizes than the traced one."""
        small = np.prod(input_sides(self.model)) < 2**21
        apart = max(
            float(np.abs(ours - theirs).max() / (np.abs(ours).max() or 1))
            for inputs in map(self.inputs, (1, 3) if small else (1,))
            for ours, theirs in zip(self.outputs(inputs), copy(inputs), strict=True)
        )
        if not apart <= TOLERANCE:
            raise UserError(
                f"in {runner}, {pretty_path(self.model.path)} gives other numbers, by {apart:.1%} of the "
                "largest. Nothing was written. Use the model through medloom.load."
            )
        return apart
