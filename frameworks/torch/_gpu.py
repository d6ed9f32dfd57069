"""Which tensors take the GPU's paths. Call it through the module, so that a test can replace it."""

from collections.abc import Callable

import torch
from torch import Tensor


def holds(tensor: Tensor) -> bool:
    return tensor.is_cuda


def index_of(tensor: Tensor) -> int:
    return tensor.get_device()


def start_copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns what waits for the copy, and gives it."""
    copy = tensor.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait() -> Tensor:
        if event is not None:
            event.synchronize()
        return copy

    return wait
