"""A model's network as a graph of plain operators, for any batch size, and the check of a copy."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from medloom.core.errors import UserError
from medloom.inference.model import LoadedModel
from medloom.io.volume import Array

TOLERANCE = 1e-3
"""Of a copy's largest difference, as a share of the largest output."""


class Graph:
    def __init__(self, model: LoadedModel) -> None:
        self.model, self.network = model, model.module.eval().requires_grad_(False)
        # An axis is free if its length follows the example's batch size.
        small, large = model.example_inputs(2), model.example_inputs(3)
        batch, self.free_axes = torch.export.Dim("batch"), []
        for name, shape in small.items():
            free = np.flatnonzero(np.not_equal(shape, large[name])).tolist()
            self.free_axes.append(
                {axis: torch.export.Dim(name) if axis else batch for axis in free}
            )
        self.input_names = [*small]

    def inputs(self, batch: int) -> tuple[Tensor, ...]:
        """Returns random inputs."""
        shapes, draws = self.model.example_inputs(batch), torch.Generator().manual_seed(batch)
        return tuple(torch.randn(shape, generator=draws) for shape in shapes.values())

    def traced(self) -> torch.export.ExportedProgram:
        with torch.no_grad():
            return torch.export.export(self.network, self.inputs(2), dynamic_shapes=self.free_axes)

    @torch.no_grad()
    def outputs(self, inputs: Sequence[Tensor]) -> list[Array]:
        given = self.network(*inputs)
        return [own.numpy() for own in ([given] if isinstance(given, Tensor) else given)]

    def check(self, copy: Callable[[Sequence[Tensor]], Sequence[Array]], runner: str) -> float:
        """The largest difference, at other batch sizes than the traced one."""
        small = np.prod(self.model.input_shape) < 2**21
        apart = max(
            float(np.abs(ours - theirs).max() / (np.abs(ours).max() or 1))
            for inputs in map(self.inputs, (1, 3) if small else (1,))
            for ours, theirs in zip(self.outputs(inputs), copy(inputs), strict=True)
        )
        if not apart <= TOLERANCE:
            raise UserError(
                f"in {runner}, {self.model} gives other numbers, by {apart:.1%} of the "
                "largest. Nothing was written. Use the model through medloom.load."
            )
        return apart
