"""Small transfers between the host and a GPU, with as few waits as can be.

On a GPU that processes share, each wait lasts until this process has had its turn.
"""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Later = Callable[[], NDArray[Any]]


def to_device(numbers: Any, device: torch.device) -> Tensor:
    """Returns the numbers as a tensor there, without waiting for the work before it."""
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)


class Reads:
    """Tensors to be read later. The first that is needed brings all the others, in one wait."""

    def __init__(self) -> None:
        self._queued: list[Tensor] = []
        self._values: list[NDArray[Any]] = []

    def later(self, x: Tensor) -> Later:
        """Returns a function that gives the values of `x`, as all the work before that call leaves them."""
        number = len(self._values) + len(self._queued)
        self._queued.append(x)
        return lambda: self._value(number)

    def _value(self, number: int) -> NDArray[Any]:
        if number >= len(self._values):
            flat = torch.cat([x.flatten().view(torch.uint8) for x in self._queued]).cpu().numpy()
            for x in self._queued:
                values, flat = flat[: x.nbytes].copy(), flat[x.nbytes :]
                self._values.append(values.view(str(x.dtype).removeprefix("torch.")).reshape(x.shape))
            self._queued.clear()
        return self._values[number]
