"""Sets the versions of CUDA side by side, and judges which differences matter, and for what.

Code for one CUDA runs on any driver of the same major version or a later one.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from horovod.runner.check_build.build import Build
from horovod.runner.check_build.conda import conda_prefix
from horovod.runner.check_build.facts import Cuda, CudaVersion, Finding, numbers, split_message
from horovod.runner.check_build.frameworks import MODULES, Framework
from horovod.runner.check_build.libraries import Library, cuda_of_nccl
from horovod.runner.check_build.toolkit import Toolkit

# The first release of the driver for each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}


def _running(problem: str, remedy: str = "") -> Finding:
    return Finding(matters_for="running", problem=problem, remedy=remedy)


def _compiling(problem: str, remedy: str = "") -> Finding:
    return Finding(matters_for="compiling", problem=problem, remedy=remedy)


def _harmless(problem: str) -> Finding:
    return Finding(matters_for="nothing", problem=problem, remedy="")


def _upgrade_for(cuda: str) -> str:
    major = numbers(cuda)[0]
    if major in _DRIVERS:
        return f"upgrade the driver to {_DRIVERS[major]} or later"
    return f"upgrade the driver to one for CUDA {major}"


def _is_too_new(cuda: str, driver: Library) -> bool:
    return bool(driver.version) and numbers(cuda)[:1] > numbers(driver.version)[:1]


def _older_build_or_newer_driver(command: str, cuda: str) -> str:
    return f"run `{command}`, or " * bool(command) + _upgrade_for(cuda)


def judged_against_driver(nccl: Library, driver: Library, torch: Framework | None) -> Library:
    """An NCCL that is too new for the driver loads, and fails only when ranks connect."""
    if nccl.problem or not _is_too_new(cuda := cuda_of_nccl(nccl.path), driver):
        return nccl
    if os.environ.get("HOROVOD_NCCL_LIBRARY"):
        command = "unset HOROVOD_NCCL_LIBRARY"
    elif torch and _is_too_new(torch.cuda, driver):  # The right PyTorch brings the right NCCL.
        command = torch.command_for(driver.version)
    elif conda_prefix(Path(nccl.path)) and "site-packages" not in nccl.path:
        command = f"conda install -c conda-forge nccl 'cuda-version<={driver.version}'"
    else:
        command = f"pip install --force-reinstall nvidia-nccl-cu{numbers(driver.version)[0]}"
    return nccl._replace(
        problem=f"it is built for CUDA {cuda}, and the driver supports {driver.version} at most",
        remedy=_older_build_or_newer_driver(command, cuda),
    )


@dataclass
class Survey:
    build: Build
    driver: Library
    nccl: Library
    frameworks: dict[str, Framework]
    toolkits: dict[str, Toolkit]

    def section(self) -> Cuda:
        findings = [*self._for_frameworks(), *self._for_back_end(), *self._for_extensions()]
        return Cuda(gpus=self.driver.gpus, versions=self._versions(), findings=findings)

    def _versions(self) -> dict[str, CudaVersion]:
        highest = "the highest that it supports, as nvidia-smi shows"
        unknown = "none can be used" if self.build.has("cuda") else "this build cannot ask it"
        rows = {"driver": (self.driver.version, highest if self.driver.version else unknown)}
        for name in MODULES:
            if framework := self.frameworks.get(name):
                built_for = "" if framework.cuda else framework.built_for()
                rows[name] = framework.cuda, f"{framework.version} {built_for}".strip()
        rows["nvcc"] = "", "none on PATH; no job needs one"
        for name, toolkit in self.toolkits.items():
            rows[name] = toolkit.cuda, str(toolkit.nvcc)
        rows["NCCL"] = cuda_of_nccl(self.nccl.path), self.nccl.version or "none can be used"
        if self.build.has("cuda_kernels"):
            cuda = ".".join(map(str, numbers(self.build.version("cuda_kernels"))))
            rows["our kernels"] = cuda, self.build.detail("cuda_kernels")
        return {name: CudaVersion(cuda=cuda, detail=text) for name, (cuda, text) in rows.items()}

    def _for_frameworks(self) -> Iterator[Finding]:
        driver = self.driver.version
        for framework in self.frameworks.values() if driver else ():
            name, cuda = framework.name, framework.cuda
            command = framework.command_for(driver)
            if _is_too_new(cuda, self.driver):
                yield _running(
                    f"{name} is built for CUDA {cuda}, and the driver supports {driver} at most, "
                    "so it cannot use a GPU",
                    _older_build_or_newer_driver(command, cuda),
                )
            elif self.driver.gpus and framework.target not in ("CUDA", ""):
                yield _running(
                    f"{name} is built for {framework.target}, so it cannot use this host's GPUs",
                    f"run `{command}`" if command else f"install its build for CUDA {driver}",
                )
            elif numbers(cuda) > numbers(driver):
                yield _harmless(
                    f"{name}'s CUDA {cuda} is later than the driver's {driver}, and runs on it, "
                    "as the major version is the same; only kernels that come as PTX alone do not"
                )
            elif cuda and cuda != driver:
                yield _harmless(f"{name}'s CUDA {cuda} runs on the driver's later {driver}")

    def _for_back_end(self) -> Iterator[Finding]:
        if not self.driver.gpus:
            if not any(framework.target == "CUDA" for framework in self.frameworks.values()):
                return
            if not self.build.has("cuda"):
                yield _running(
                    "this build has no CUDA plugin, so only jobs on the CPU work",
                    split_message(self.build.not_built()["CUDA"])[1],
                )
                return
            yield _running(
                "no GPU can be used here, so only jobs on the CPU work. On a login node that is "
                "normal: this same install uses the GPUs of a host that has them",
                "to check such a host, run `horovodrun --check-build -H HOST`",
            )
            return
        staged = "GPU tensors go through host memory, which is slower"
        forced = os.environ.get("HOROVOD_GPU_OPERATIONS", "").strip().lower()
        remedy = self.nccl.remedy or split_message(self.build.not_built().get("NCCL", ""))[1]
        if forced in ("cpu", "mpi"):
            undo = "run `unset HOROVOD_GPU_OPERATIONS`"
            yield _running(f"HOROVOD_GPU_OPERATIONS is {forced}, so {staged}", undo)
        elif self.nccl.problem and forced == "nccl":
            failing = "HOROVOD_GPU_OPERATIONS is nccl, so every operation on a GPU tensor fails"
            yield _running(f"NCCL cannot be used, and {failing}", remedy)
        elif self.nccl.problem:
            yield _running(f"NCCL cannot be used, so {staged}", remedy)
        if _is_too_new(kernels := self.build.version("cuda_kernels"), self.driver):
            yield _running(
                f"our kernels need a driver for CUDA {numbers(kernels)[0]}; jobs still work, and "
                "fuse tensors by plain copies, which is slower",
                _upgrade_for(kernels),
            )

    def _for_extensions(self) -> Iterator[Finding]:
        if not self.toolkits:
            return
        name, toolkit = list(self.toolkits.items())[-1]
        subject = "nvcc" if name == "nvcc" else f"the nvcc in {name}"
        if toolkit.problem:
            undo = f"correct {name}, or run `unset {name}`"
            yield _compiling(toolkit.problem, "install it again" if name == "nvcc" else undo)
            return
        for framework in self.frameworks.values():
            wanted, found = numbers(framework.cuda), numbers(toolkit.cuda)
            if wanted == found[: len(wanted)]:
                continue
            effect = "an extension for it may not work"
            if framework.name == "PyTorch":
                minor = "PyTorch warns when it compiles an extension, and apex refuses"
                effect = minor if wanted[0] == found[0] else "it refuses to compile an extension"
            yield _compiling(
                f"{subject} is CUDA {toolkit.cuda} and {framework.name} is built for "
                f"{framework.cuda}, so {effect}",
                f"run `{toolkit.command_to_match(framework.cuda, framework.folder)}`",
            )
        if _is_too_new(toolkit.cuda, self.driver):
            yield _compiling(
                f"what {subject} compiles, for CUDA {toolkit.cuda}, does not run on a driver that "
                f"supports {self.driver.version} at most",
                f"compile with the framework's CUDA, or {_upgrade_for(toolkit.cuda)}",
            )
        if (missing := toolkit.missing_headers()) is None:
            yield _harmless(f"{toolkit.nvcc} is not inside a toolkit, so no headers were checked")
        elif missing:
            yield _compiling(
                f"the toolkit in {toolkit.root} lacks {', '.join(missing)}",
                f"run `{toolkit.command_to_add(missing)}`",
            )
