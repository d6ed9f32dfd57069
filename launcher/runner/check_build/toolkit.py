"""The CUDA toolkits that would compile other packages' extensions. No job uses one."""

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from horovod.runner.check_build import children
from horovod.runner.check_build.conda import conda_prefix

# What PyTorch's own headers and common extensions include, and each one's package: first for conda
# and apt, and then as an extra of pip's cuda-toolkit.
_HEADERS = {
    "cuda.h": ("cuda-cudart-dev", "cudart"),
    "cuda_runtime.h": ("cuda-cudart-dev", "cudart"),
    "cuda_profiler_api.h": ("cuda-profiler-api", "profiler"),
    "thrust/version.h": ("cuda-cccl", "cccl"),
    "cublas_v2.h": ("libcublas-dev", "cublas"),
    "cusparse.h": ("libcusparse-dev", "cusparse"),
    "cusolverDn.h": ("libcusolver-dev", "cusolver"),
    "curand_kernel.h": ("libcurand-dev", "curand"),
}
_INCLUDE_FOLDERS = ("include", "include/cccl", "targets/*/include", "targets/*/include/cccl")


class Toolkit(NamedTuple):
    nvcc: Path
    cuda: str
    problem: str  # Why its version is not known.

    @property
    def root(self) -> Path:
        """conda's bin/nvcc may be a link into a part of the environment."""
        real = Path(os.path.realpath(self.nvcc))
        return self.conda_prefix() or real.parent.parent

    def conda_prefix(self) -> Path | None:
        real = Path(os.path.realpath(self.nvcc))
        return None if "site-packages" in real.parts else conda_prefix(real)

    def missing_headers(self) -> list[str] | None:
        """None if this nvcc is a wrapper, with its toolkit somewhere else."""
        root = self.root
        folders = [folder for pattern in _INCLUDE_FOLDERS for folder in root.glob(pattern)]
        missing = [
            header
            for header in _HEADERS
            if not any(os.path.exists(folder / header) for folder in folders)
        ]
        is_toolkit = self.conda_prefix() or os.path.exists(root / "bin" / "nvcc.profile")
        return missing if is_toolkit or "cuda_runtime.h" not in missing else None

    def command_to_add(self, headers: list[str]) -> str:
        packages, extras = zip(*dict.fromkeys(_HEADERS[header] for header in headers), strict=True)
        if self.conda_prefix():
            return f"conda install -c conda-forge {' '.join(packages)} cuda-version={self.cuda}"
        if "site-packages" in self.root.parts:
            return f"pip install 'cuda-toolkit[{','.join(extras)}]=={self.cuda}.*'"
        suffix = self.cuda.replace(".", "-")
        return "apt install " + " ".join(f"{package}-{suffix}" for package in packages)

    def command_to_match(self, cuda: str, framework: Path) -> str:
        """The command that makes extensions compile with the toolkit of a framework's CUDA."""
        if os.path.exists((other := self.root.parent / f"cuda-{cuda}") / "bin" / "nvcc"):
            return f"export CUDA_HOME={other}"
        if prefix := conda_prefix(framework) or self.conda_prefix():
            install = f"conda install -c conda-forge cuda-toolkit={cuda}"
            return install if prefix == self.root else f"{install} && export CUDA_HOME={prefix}"
        package = f"cuda-toolkit-{cuda.replace('.', '-')}"
        return f"apt install {package} && export CUDA_HOME=/usr/local/cuda-{cuda}"


def _examine(nvcc: Path) -> Toolkit:
    try:
        ended = children.run([str(nvcc), "--version"], children.SECONDS_TO_LOAD)
        if ended.status != 0:
            raise ended.failure()
    except children.ChildError as error:
        return Toolkit(nvcc, "", f"`{nvcc} --version` {error}")
    if match := re.search(r"release (\d+\.\d+)", ended.stdout):
        return Toolkit(nvcc, match[1], "")
    return Toolkit(nvcc, "", f"`{nvcc} --version` names no release of CUDA")


def find_toolkits() -> dict[str, Toolkit]:
    """The toolkit on PATH, as "nvcc"; then any other that a variable names, which builds prefer."""
    found = {}
    if on_path := shutil.which("nvcc"):
        found["nvcc"] = _examine(Path(on_path))
    if variable := next(filter(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), None):
        named = Path(os.environ[variable], "bin", "nvcc")
        if not on_path or os.path.realpath(on_path) != os.path.realpath(named):
            found[variable] = _examine(named)
    return found
