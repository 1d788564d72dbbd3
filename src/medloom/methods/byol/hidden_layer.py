"""Reads a backbone's features at one of its modules, in place of its pooled output."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from medloom.core.errors import UserError, did_you_mean


@dataclass(frozen=True)
class HiddenLayer:
    name: str
    input_shape: tuple[int, ...]

    def __call__(self, encoder: nn.Module, images: Tensor) -> Tensor:
        """Returns the module's (B, D) output, averaged over its positions or tokens."""
        outputs: list[object] = []
        layer = encoder.get_submodule(self.name)
        with layer.register_forward_hook(lambda _, __, output: outputs.append(_copied(output))):
            encoder(images)
        if not (outputs and isinstance(features := outputs[0], Tensor)):
            raise UserError(f"hidden_layer={self.name} outputs no tensor. Name another module.")
        if features.ndim == 4 and getattr(encoder, "output_fmt", "NCHW") == "NCHW":
            features = features.movedim(1, -1)
        return features.reshape(len(features), -1, features.shape[-1]).mean(1)

    @torch.no_grad()
    def width(self, encoder: nn.Module) -> int:
        if self.name not in (names := dict(encoder.named_modules())):
            hint = did_you_mean(self.name, names)
            raise UserError(f"hidden_layer={self.name} is not a module of the backbone. {hint}")
        # In training mode, this pass would enter the batch-norm statistics.
        width = self(encoder.eval(), torch.zeros(1, *self.input_shape)).shape[1]
        encoder.train()
        return width


def _copied(output: object) -> object:
    """The next layer may be an activation that works in place."""
    return output.clone() if isinstance(output, Tensor) else output
