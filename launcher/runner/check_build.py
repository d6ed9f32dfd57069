"""`horovodrun --check-build`: Horovod's three lists, which scripts read, and then the reasons."""

import importlib.metadata
import importlib.util

import horovod
from horovod.common import _core
from horovod.common.util import why_not_built


def _adapter(module: str) -> str | None:
    found = importlib.util.find_spec(f"horovod.{module}")
    return None if found else "this release has no adapter for it"


def _torch_status() -> str:
    # From its metadata: importing it would take seconds, and may crash.
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "not installed; run `pip install torch` (nothing needs rebuilding)"
    if tuple(int(part) for part in version.split(".")[:2]) < (2, 1):
        return f"{version} is too old; run `pip install --upgrade torch` for 2.1 or later"
    return f"{version} is installed"


def build_report() -> str:
    # Each entry's reason for being absent, or None.
    sections: dict[str, dict[str, str | None]] = {
        "Frameworks": {
            "TensorFlow": _adapter("tensorflow"),
            "PyTorch": _adapter("torch"),
            "MXNet": "MXNet has been retired",
        },
        "Controllers": {"MPI": why_not_built("mpi"), "Gloo": None},
        "Tensor Operations": {
            **{name: why_not_built(name.lower()) for name in ("NCCL", "DDL", "CCL", "MPI", "Gloo")},
            "Shared memory": None,
        },
    }
    lines = [f"Horovod v{horovod.__version__}:"]
    absent: dict[str, str] = {}
    for title, entries in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{' ' if reason else 'X'}] {name}" for name, reason in entries.items()]
        absent |= {name: reason for name, reason in entries.items() if reason}
    if "MPI" not in absent:
        families = {"Open MPI": why_not_built("openmpi"), "MPICH": why_not_built("mpich")}
        absent |= {name: reason for name, reason in families.items() if reason}
    lines += [
        "",
        "On this host:",
        f"    PyTorch: {_torch_status()}",
        f"    Shared memory: {_core.best_cpu_kernels()} kernels",
        "    The Gloo controller is horovod-ng's own rendezvous, and needs no library.",
        "",
        "Not built:",
        *(f"    {name}: {reason}" for name, reason in absent.items()),
    ]
    return "\n".join(lines)
