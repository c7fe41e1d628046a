"""Move replayed images about, so that a network can't learn them by heart (arXiv 2004.13649)."""

from typing import NamedTuple

import torch as th
from torch.nn import functional as F


class Shift(NamedTuple):
    """Moves every other image of a batch by one random offset, of up to ``cells`` each way. Zeros come in at the edges.

    The rest teach what depends on the very cell, such as what is next to the centre of an agent's own view.
    """

    cells: int
    channels_last: bool

    def __call__(self, images: th.Tensor) -> th.Tensor:
        axes = (-3, -2) if self.channels_last else (-2, -1)
        moved = F.pad(images, [0, 0] * self.channels_last + [self.cells] * 4)
        # The offsets stay tensors, so that a recording draws new ones.
        for axis, start in zip(axes, th.randint(2 * self.cells + 1, (2,), device=images.device).unbind(), strict=True):
            moved = moved.index_select(axis, start + th.arange(images.shape[axis], device=images.device))
        stays = th.arange(len(images), device=images.device) % 2 == 1
        return th.where(stays.view(-1, *[1] * (images.dim() - 1)), images, moved)
