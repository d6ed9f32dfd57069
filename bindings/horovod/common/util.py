"""What this build contains."""

import importlib.util

from horovod.common import _core

# Horovod's optional parts that every build lacks, and why.
_NOT_BUILT = {
    "nccl": "this release has no GPU back end",
    "cuda": "this release has no GPU back end",
    "rocm": "AMD GPUs are not supported",
    "ddl": "IBM has discontinued DDL",
    "ccl": "oneCCL is not supported",
}


def why_not_built(part: str) -> str | None:
    """The reason that an optional part is absent, or None if it is present."""
    return _NOT_BUILT.get(part) or _core.why_not_built(part)


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether the adapter for a framework, such as "torch", and the framework are installed."""
    return all(
        importlib.util.find_spec(module) is not None
        for module in (f"horovod.{ext_base_name}", ext_base_name)
    )


def mpi_built(verbose: bool = False) -> bool:
    return why_not_built("mpi") is None


def gloo_built(verbose: bool = False) -> bool:
    return why_not_built("gloo") is None


def nccl_built(verbose: bool = False) -> bool:
    return why_not_built("nccl") is None


def cuda_built(verbose: bool = False) -> bool:
    return why_not_built("cuda") is None


def rocm_built(verbose: bool = False) -> bool:
    return why_not_built("rocm") is None


def ddl_built(verbose: bool = False) -> bool:
    return why_not_built("ddl") is None


def ccl_built(verbose: bool = False) -> bool:
    return why_not_built("ccl") is None
