"""What this build contains."""

import importlib.util
import re
import warnings

from horovod.common import _core, manifest

_ADAPTER_OF_MODULE = {"torch": "pytorch", "tensorflow": "tensorflow", "mxnet": "mxnet"}
# The plugin does not compile against an older nccl.h.
_OLDEST_NCCL = 21400


def why_not_built(part: str) -> str | None:
    """The reason that "mpi", or one of `manifest.PARTS`, is absent; or None if it is present."""
    # The core holds a copy of the manifest's reasons, and also notices a plugin that is gone.
    return _core.why_not_built(part)


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether the adapter for a framework, such as "torch", and the framework are installed."""
    # An earlier install of Horovod may have left an adapter's folder in the package.
    if ext_base_name in _ADAPTER_OF_MODULE and why_not_built(_ADAPTER_OF_MODULE[ext_base_name]):
        return False
    return all(
        importlib.util.find_spec(module) is not None
        for module in (f"horovod.{ext_base_name}", ext_base_name)
    )


def mpi_built(verbose: bool = False) -> bool:
    """Whether this build has a plugin for Open MPI or MPICH."""
    return why_not_built("mpi") is None


def gloo_built(verbose: bool = False) -> bool:
    """Whether this build has the Gloo plugin."""
    return why_not_built("gloo") is None


def nccl_built(verbose: bool = False) -> int:
    """The version code of the NCCL headers that were used, as in 22809 for 2.28.9; or else 0."""
    if why_not_built("nccl"):
        return 0
    try:
        version = manifest.read()["nccl"].version
        fault = f"the build's manifest gives {version!r} as NCCL's version"
    except manifest.ManifestError as error:
        version, fault = "", str(error)
    if match := re.match(r"(\d+)\.(\d+)\.(\d+)", version):
        return int(match[1]) * 10000 + int(match[2]) * 100 + int(match[3])
    warnings.warn(f"nccl_built() returns the oldest version possible, since {fault}", stacklevel=2)
    return _OLDEST_NCCL


def cuda_built(verbose: bool = False) -> bool:
    """Whether this build has the CUDA plugin. There need not be a GPU."""
    return why_not_built("cuda") is None


def rocm_built(verbose: bool = False) -> bool:
    """False: AMD GPUs are not supported."""
    return False


def ddl_built(verbose: bool = False) -> bool:
    """False: IBM's DDL is not supported."""
    return why_not_built("ddl") is None


def ccl_built(verbose: bool = False) -> bool:
    """False: Intel's oneCCL is not supported."""
    return why_not_built("ccl") is None
