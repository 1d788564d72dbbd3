"""What a run can afford: how much of a ViT it trains, and how many views of a case it caches."""

from dataclasses import dataclass

BACKWARD_COST = 2.5
"""The time of a block's backward pass and update, in forward passes."""
HEAD_COST = 0.15
"""The minimum time of training on a cached sample, in forward passes."""
MIN_EPOCHS = {"fine-tune": 30, "last-blocks": 15}
"""With fewer epochs than this, `auto` trains less of a ViT, and spends the time on more views."""
MAX_VIEWS = 32
VIEW_REUSE = 2
"""Caching pays only if a cached view is used this often."""


@dataclass(frozen=True)
class Budget:
    """The compute for each training case: `epochs` or, with `--minutes`, `forward_passes`."""

    epochs: float | None = None
    forward_passes: float = 0

    def _epochs_at(self, cost: float) -> float:
        """`cost` is that of one sample, in forward passes of the encoder."""
        return self.epochs or self.forward_passes / cost

    def adaptation(self, last_blocks: float, is_cpu: bool) -> str:
        """`last_blocks` is the fraction of the encoder that `last-blocks` would train."""
        # Without a time budget, a CPU would take hours to fine-tune all of it.
        is_slow = is_cpu and self.epochs
        if not is_slow and self._epochs_at(1 + BACKWARD_COST) >= MIN_EPOCHS["fine-tune"]:
            return "fine-tune"
        cost = last_blocks * (1 + BACKWARD_COST) + (1 - last_blocks) / VIEW_REUSE
        return "last-blocks" if self._epochs_at(cost) >= MIN_EPOCHS["last-blocks"] else "probe"

    def cached_views(self, frozen: float) -> int:
        """`frozen` is the fraction of the encoder that a cache replaces. 0 means no cache."""
        if self.epochs:
            return min(MAX_VIEWS, int(self.epochs / VIEW_REUSE**2))
        trained = (1 - frozen) * (1 + BACKWARD_COST)
        if self._epochs_at(frozen + trained) >= 4 * MAX_VIEWS:
            return 0  # so few cases gain more from a new view in every step
        views = self._epochs_at(frozen + VIEW_REUSE * max(trained, HEAD_COST))
        return max(1, min(MAX_VIEWS, int(views)))
