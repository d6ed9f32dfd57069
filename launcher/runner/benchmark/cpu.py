"""An allreduce in host memory, with no framework."""

import ctypes
import mmap
import operator
import os
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

from horovod.common import _core, basics
from horovod.common.constants import ALLREDUCE, WAIT_FOLLOWS
from horovod.common.process_sets import global_process_set
from horovod.runner.benchmark.dtypes import DTYPES, Dtype
from horovod.runner.benchmark.records import OPS, Plan

_DLPACK_CPU = 1
_CAPSULE_NAME = b"dltensor"  # A capsule keeps only a pointer to it.
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("device_type", c_int32), ("device_index", c_int32), ("ndim", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16), ("shape", POINTER(c_int64)),
        ("strides", c_void_p), ("byte_offset", c_uint64), ("context", c_void_p),
        ("deleter", c_void_p),
    )  # fmt: skip


class _Tensor:
    """A host buffer as a DLPack capsule. The bridge does not consume it, so it is made once."""

    def __init__(self, dtype: Dtype, size: int) -> None:
        self.memory = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        address = ctypes.addressof(c_uint8.from_buffer(self.memory))
        shape = ctypes.pointer(c_int64(size // dtype.size))
        self._managed = _ManagedTensor(
            address, _DLPACK_CPU, 0, 1, dtype.code, 8 * dtype.size, 1, shape
        )
        self.capsule = _new_capsule(ctypes.addressof(self._managed), _CAPSULE_NAME, None)


_bridge = _core.Bridge(_Tensor, operator.attrgetter("capsule"), None)


def describe_backend(host_count: int) -> str:
    operations = os.environ.get("HOROVOD_CPU_OPERATIONS", "").strip().lower()
    network = "MPI" if basics.mpi_enabled() and operations != "gloo" else "Gloo"
    if operations in ("gloo", "mpi"):
        return network
    return "shared memory" if host_count == 1 else f"shared memory and {network}"


class CpuAllreduce:
    def __init__(self, plan: Plan, size: int) -> None:
        self._op = OPS[plan.op]
        self._input, self._output = (_Tensor(DTYPES[plan.dtype], size) for _ in range(2))
        self.input = self._input.memory

    def load(self) -> None:
        ctypes.memset(ctypes.byref(c_uint8.from_buffer(self._output.memory)), 0, len(self.input))

    def repeat(self, times: int) -> None:
        submit, source, target, op = _bridge.submit, self._input, self._output, self._op
        for _ in range(times):
            submit(
                ALLREDUCE, source, target, "benchmark", global_process_set, op, 1.0, 1.0,
                WAIT_FOLLOWS, None, None,
            ).wait()  # fmt: skip

    def output(self) -> memoryview:
        return self._output.memory
