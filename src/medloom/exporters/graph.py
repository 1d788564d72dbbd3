"""Traces a network into a graph with a dynamic batch size, and verifies an export against it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from medloom.core.errors import UserError
from medloom.inference.model import LoadedModel
from medloom.io.volume import Array

TOLERANCE = 1e-3
"""The largest difference that an export may have, as a fraction of the largest output."""


class Graph:
    def __init__(self, model: LoadedModel) -> None:
        self.model, self.network = model, model.module.eval().requires_grad_(False)
        # An axis is dynamic if its length follows the example's batch size.
        small, large = model.example_inputs(2), model.example_inputs(3)
        batch, self.dynamic_axes = torch.export.Dim("batch"), []
        for name, shape in small.items():
            axes = np.flatnonzero(np.not_equal(shape, large[name])).tolist()
            self.dynamic_axes.append(
                {axis: torch.export.Dim(name) if axis else batch for axis in axes}
            )
        self.input_names = [*small]

    def inputs(self, batch: int) -> tuple[Tensor, ...]:
        """Returns random inputs."""
        shapes, rng = self.model.example_inputs(batch), torch.Generator().manual_seed(batch)
        return tuple(torch.randn(shape, generator=rng) for shape in shapes.values())

    def traced(self) -> torch.export.ExportedProgram:
        with torch.no_grad():
            return torch.export.export(
                self.network, self.inputs(2), dynamic_shapes=self.dynamic_axes
            )

    @torch.no_grad()
    def outputs(self, inputs: Sequence[Tensor]) -> list[Array]:
        result = self.network(*inputs)
        return [tensor.numpy() for tensor in ([result] if isinstance(result, Tensor) else result)]

    def check(self, exported: Callable[[Sequence[Tensor]], Sequence[Array]], runtime: str) -> float:
        """Returns the largest relative difference, at batch sizes other than the traced one."""
        small = np.prod(self.model.input_shape) < 2**21
        difference = max(
            float(np.abs(ours - theirs).max() / (np.abs(ours).max() or 1))
            for inputs in map(self.inputs, (1, 3) if small else (1,))
            for ours, theirs in zip(self.outputs(inputs), exported(inputs), strict=True)
        )
        if not difference <= TOLERANCE:
            raise UserError(
                f"in {runtime}, {self.model} gives other numbers, by {difference:.1%} of the "
                "largest. Nothing was written. Use the model through medloom.load."
            )
        return difference
