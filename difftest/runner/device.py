"""Chooses between the GPU and the CPU."""

import warnings

import torch

from ..errors import UsageError
from .gpus import why_unusable


def choose_device(asked: str | None, option: str = "--device {}") -> str:
    """Raises UsageError if there is a GPU that torch cannot use, since a run on the CPU would look fine.

    `option` is how the user names a device, for the messages.
    """
    on_gpu, on_cpu = option.format("cuda"), option.format("cpu")
    remedy = f"Mend that, or add {on_cpu} to run on the CPU."
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        try:
            torch.ones(1, device="cuda").sum().item()
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(f"torch {torch.__version__} cannot run on this GPU: {cause}. {remedy}") from None
        return "cuda"
    if why := why_unusable(torch.version.cuda, [str(warning.message) for warning in caught]):
        raise UsageError(f"this machine has a GPU that torch {torch.__version__} cannot use: {why}. {remedy}")
    if asked:
        raise UsageError(f"{on_gpu}: torch {torch.__version__} sees no GPU. Use {on_cpu}.")
    return "cpu"
