"""Which tensors take the GPU's paths. Call it through the module, so that a test can replace it."""

from torch import Tensor


def holds(tensor: Tensor) -> bool:
    return tensor.is_cuda


def index_of(tensor: Tensor) -> int:
    return tensor.get_device()
