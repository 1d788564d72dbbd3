"""LoRA: low-rank updates of frozen layers (Hu et al., 2021, arXiv:2106.09685)."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from medloom.core.autocast import full_precision
from medloom.networks.settings import LoraSettings


class Update(nn.Module):
    """The paper's A and B."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-1, 1) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))


class LoraLinear(nn.Module):
    """Computes Wx + b + (α/√r)·B·A·dropout(x). The output may fuse `parts`, such as q, k and v."""

    def __init__(
        self, base: nn.Linear, parts: Sequence[str], settings: LoraSettings, dropout: float
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.weight, self.bias, self.parts, self.settings = base.weight, base.bias, parts, settings
        self.updates = nn.ModuleDict(
            {
                part: Update(base.in_features, base.out_features // len(parts), settings.rank)
                for part in parts
                if part in settings.projections
            }
        )

    def forward(self, x: Tensor) -> Tensor:
        # Compute B·(A·x): the product BA would be a second full layer, with a full gradient.
        rows, dropout = x.flatten(0, -2), self.dropout
        if self.training and dropout:  # each part draws its own mask
            low = torch.cat(
                [F.linear(F.dropout(rows, dropout), down) for down in self._downs()], dim=1
            )
        else:
            low = F.linear(rows, torch.cat(self._downs()))
        y = F.linear(rows, self.weight, self.bias)
        return y.addmm_(low, self._ups().T.to(low.dtype)).unflatten(0, x.shape[:-1])

    def _downs(self) -> list[Tensor]:
        return [update.get_parameter("down") for update in self.updates.values()]

    def _ups(self) -> Tensor:
        """Returns the scaled B matrices as one block-diagonal (outputs, total rank) matrix."""
        absent = self.weight.new_zeros(len(self.weight) // len(self.parts), 0)
        ups = (self.updates[part].up if part in self.updates else absent for part in self.parts)
        return torch.block_diag(*ups) * (self.settings.alpha / self.settings.rank**0.5)

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """Returns an equivalent plain layer. The frozen weight is not modified."""
        (outputs, inputs), downs = self.weight.shape, torch.cat(self._downs())
        layer = nn.Linear(inputs, outputs, device="meta")
        layer.weight = nn.Parameter(self.weight + self._ups() @ downs, requires_grad=False)
        layer.bias = self.bias
        return layer


def add_lora(
    blocks: Iterable[nn.Module], layers: dict[str, str], settings: LoraSettings, dropout: float
) -> None:
    """`layers` maps each linear layer of a block to the projections it holds, such as "qkv"."""
    for block in blocks:
        for name, parts in layers.items():
            if set(parts) & set(settings.projections):
                base = block.get_submodule(name)
                assert isinstance(base, nn.Linear)
                block.set_submodule(name, LoraLinear(base, parts, settings, dropout))


def merge_lora(network: nn.Module) -> None:
    for name, layer in [*network.named_modules()]:
        if isinstance(layer, LoraLinear):
            network.set_submodule(name, layer.merged())


def has_lora(weights: Iterable[str]) -> bool:
    """Returns whether a state dict's keys include low-rank updates that are not yet merged."""
    return any(".updates." in key for key in weights)


class WeightUpdate(Update):
    """Adds B·A to the weight of any linear or convolutional layer, as a parametrization."""

    def forward(self, weight: Tensor) -> Tensor:
        with full_precision(weight.device):
            return weight + (self.up @ self.down).view(weight.shape)


def add_weight_updates(network: nn.Module, weights: Iterable[Tensor], rank: int) -> None:
    """Gives LoRA to each of these weights that is a matrix or a kernel of a higher rank."""
    chosen = {
        id(weight)
        for weight in weights
        if weight.ndim > 1 and min(len(weight), weight[0].numel()) > rank
    }
    for layer in [*network.modules()]:
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d) and id(layer.weight) in chosen:
            update = WeightUpdate(layer.weight[0].numel(), len(layer.weight), rank)
            parametrize.register_parametrization(layer, "weight", update)


@torch.no_grad()
def merged_state(network: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict that the network has without `add_weight_updates`, with them added."""
    state = network.state_dict()
    return {key: state[key] for key in state if ".parametrizations." not in key} | {
        f"{name}.weight": cast(Tensor, layer.weight)
        for name, layer in network.named_modules()
        if parametrize.is_parametrized(layer)
    }
