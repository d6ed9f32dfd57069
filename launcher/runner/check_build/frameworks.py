"""Which frameworks are installed, and for which CUDA, read from their files without an import."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

from horovod.common.util import is_version_greater_equal_than
from horovod.runner.check_build.conda import conda_version
from horovod.runner.check_build.facts import Status, numbers, status

MODULES = {"PyTorch": "torch", "TensorFlow": "tensorflow", "MXNet": "mxnet", "JAX": "jax"}
NOT_BUILT = "not built; the reason is above"

_OLDEST = {"PyTorch": "2.1", "TensorFlow": "2.15", "MXNet": "1.9", "JAX": "0.5.3"}
# MXNet uses `numpy.bool` as it is imported, which NumPy 1.24 removed.
_NUMPY_FOR_MXNET = "'numpy<1.24'"
_PYTHON_FOR_MXNET = "on Python 3.11 or earlier"  # That NumPy runs on no later one.
# What pip takes by default is built for CUDA 12 up to 2.10, on x86-64, and for CUDA 13 after that.
_TORCH_FOR_CUDA_12 = "'torch<2.11'"
_CONDA_PACKAGES_FOR_GPUS = {
    "PyTorch": "pytorch-gpu",
    "TensorFlow": "tensorflow-gpu",
    "JAX": "jax 'jaxlib=*=*cuda*'",
}
_TENSORFLOW_DISTRIBUTIONS = (
    *("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tensorflow-aarch64", "tensorflow-rocm"),
    *("tf-nightly", "tf-nightly-cpu", "intel-tensorflow"),
)


class Framework(NamedTuple):
    name: str
    folder: Path
    distribution: str  # Its name for the installer that it came from.
    from_conda: bool
    version: str
    target: str  # "CUDA", "ROCm", "XPU", "the CPU", or empty if its files do not say.
    cuda: str

    def built_for(self) -> str:
        return f"for {self.target} {self.cuda}".strip() if self.target else ""

    def own_nccl(self) -> Path | None:
        """The NCCL that importing this framework loads, and that jobs therefore use."""
        if self.name != "PyTorch" or self.target != "CUDA":
            return None
        folders = self.folder / "lib", self.folder.parent / "nvidia" / "nccl" / "lib"
        return next(filter(os.path.exists, (folder / "libnccl.so.2" for folder in folders)), None)

    def reinstall(self) -> str:
        release = self.version.partition("+")[0]
        wanted = self.distribution + (f"=={release}" if release else "")
        return f"run `{'conda' if self.from_conda else 'pip'} install --force-reinstall {wanted}`"

    def command_for(self, driver: str) -> str:
        """The command that installs a build for this driver; empty if no one command does."""
        major = numbers(driver)[0]
        if self.name == "MXNet":  # Its last builds are for CUDA 11.
            return f"pip uninstall {self.distribution}; pip install mxnet-cu112" * (major >= 11)
        if self.from_conda:
            package = _CONDA_PACKAGES_FOR_GPUS[self.name]
            return f"conda install -c conda-forge {package} 'cuda-version<={driver}'"
        if major < 12:
            return ""
        if self.name == "JAX":
            return f"pip install --upgrade 'jax[cuda{min(major, 13)}]'"
        if self.name == "TensorFlow":
            return "pip install --force-reinstall 'tensorflow[and-cuda]'"
        if major > 12:
            return "pip install --force-reinstall torch"
        if platform.machine() == "x86_64":
            return f"pip install --force-reinstall {_TORCH_FOR_CUDA_12}"
        return ""


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace")
    return ""


def _group(pattern: str, text: str) -> str:
    match = re.search(pattern, text, re.MULTILINE)
    return match[1] if match else ""


def _distribution(folder: Path, *names: str) -> tuple[str, str]:
    """The name and version of the first of these that is installed beside a package."""
    for name in names:
        for found in importlib.metadata.distributions(name=name, path=[str(folder.parent)]):
            return name, found.version or ""
    return names[0], ""


def _torch(folder: Path) -> Framework:
    text = _text(folder / "version.py")

    def value(name: str) -> str:
        return _group(rf"""^{name}\b[^=\n]*= *['"]([^'"]+)""", text)

    conda = conda_version(folder, "pytorch")
    version = value("__version__") or _distribution(folder, "torch")[1] or conda
    targets = {"CUDA": value("cuda"), "ROCm": value("hip"), "XPU": value("xpu"), "the CPU": text}
    target = next((name for name, sign in targets.items() if sign), "")
    distribution = "pytorch" if conda else "torch"
    return Framework("PyTorch", folder, distribution, bool(conda), version, target, value("cuda"))


def _tensorflow(folder: Path) -> Framework:
    # Some versions write this file's data as a dict, and others as a list of pairs.
    text = _text(folder / "python" / "platform" / "build_info.py")
    targets = {
        "CUDA": _group(r"is_cuda_build\W+(True)", text),
        "ROCm": _group(r"is_rocm_build\W+(True)", text),
        "the CPU": text,
    }
    target = next((name for name, sign in targets.items() if sign), "")
    cuda = _group(r"cuda_version\W+(\d+(?:\.\d+)?)", text) if target == "CUDA" else ""
    distribution, version = _distribution(folder, *_TENSORFLOW_DISTRIBUTIONS)
    # Newer wheels give the CUDA version only as a minimum requirement.
    if target == "CUDA" and not cuda:
        for metadata in folder.parent.glob(f"tensorflow-{version}.dist-info/METADATA"):
            cuda = _group(r"^Requires-Dist: nvidia-cuda-runtime.*>= ?(\d+\.\d+)", _text(metadata))
    if conda := conda_version(folder, "tensorflow-base"):
        distribution = "tensorflow-base"
    version = version or conda
    return Framework("TensorFlow", folder, distribution, bool(conda), version, target, cuda)


def _names_beside(folder: Path, pattern: str) -> list[str]:
    """The distributions beside a package whose names match, with hyphens as pip shows them."""
    records = sorted(folder.parent.glob(f"{pattern}.dist-info"))
    return [record.name.partition("-")[0].replace("_", "-") for record in records]


def _mxnet(folder: Path) -> Framework:
    # Each build for GPUs is a distribution of its own, such as mxnet-cu112.
    distribution = next(iter(_names_beside(folder, "mxnet_cu*")), "mxnet")
    digits = _group(r"-cu(\d+)", distribution)
    version = _group(r'^__version__ = "([^"]+)', _text(folder / "libinfo.py"))
    from_conda = bool(conda_version(folder, "mxnet"))
    target = "CUDA" if digits else "the CPU" if _distribution(folder, "mxnet")[1] else ""
    cuda = digits and f"{digits[:-1]}.{digits[-1]}"
    return Framework("MXNet", folder, distribution, from_conda, version, target, cuda)


def _jax(folder: Path) -> Framework:
    # JAX reaches GPUs through plugins, such as jax-cuda12-plugin.
    plugins = " ".join(_names_beside(folder, "jax_*_plugin-*"))
    cuda = max(re.findall(r"-cuda(\d+)-", plugins), default="")
    target = "CUDA" if cuda else "ROCm" if "rocm" in plugins else "the CPU"
    conda = conda_version(folder, "jax")
    version = _distribution(folder, "jax")[1] or conda
    return Framework("JAX", folder, "jax", bool(conda), version, target, cuda)


def installed() -> dict[str, Framework]:
    found = {}
    readers = {"PyTorch": _torch, "TensorFlow": _tensorflow, "MXNet": _mxnet, "JAX": _jax}
    for name, read in readers.items():
        spec = importlib.util.find_spec(MODULES[name])
        # A folder that an uninstall has left behind has no origin.
        if spec is not None and spec.origin is not None:
            found[name] = read(Path(spec.origin).parent)
    return found


def framework_status(name: str, framework: Framework | None, has_adapter: bool) -> Status:
    if framework is None and not has_adapter:
        return status(problem="not installed, and its adapter is not built")
    if framework is None:
        remedy = f"run `pip install {MODULES[name]}`; nothing needs rebuilding"
        if name == "MXNet":
            remedy = f"run `pip install mxnet {_NUMPY_FOR_MXNET}`, {_PYTHON_FOR_MXNET}"
        return status(problem="not installed", remedy=remedy)
    problem = remedy = ""
    _, numpy = _distribution(framework.folder, "numpy")
    if not has_adapter:
        problem = f"it is installed, but its adapter is {NOT_BUILT}"
    elif not numbers(framework.version):
        problem, remedy = "its files give no version, so it is damaged", framework.reinstall()
    elif not is_version_greater_equal_than(framework.version, _OLDEST[name]):
        problem = f"it is older than {_OLDEST[name]}"
        upgrade = "conda update" if framework.from_conda else "pip install --upgrade"
        remedy = f"run `{upgrade} {framework.distribution}`"
    elif name == "MXNet" and numbers(numpy) >= (1, 24):
        problem = f"it cannot be imported with NumPy {numpy}"
        remedy = f"run `pip install {_NUMPY_FOR_MXNET}`, {_PYTHON_FOR_MXNET}"
    return status(framework.version, framework.built_for(), str(framework.folder), problem, remedy)
