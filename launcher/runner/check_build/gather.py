"""Makes the report of this host."""

import functools
import json

import horovod
from horovod.common import _core
from horovod.runner.check_build import children, cuda, frameworks, libraries
from horovod.runner.check_build.build import Build
from horovod.runner.check_build.facts import FORMAT, Report, status
from horovod.runner.check_build.toolkit import find_toolkits
from horovod.runner.check_build.trials import run_trials


def gather(with_trials: bool) -> Report:
    build = Build()
    toolkits = children.in_background(find_toolkits)
    installed = frameworks.installed()
    torch = installed.get("PyTorch")
    loaded = {"nccl": torch.own_nccl() if torch else None}
    probes = {
        part: children.in_background(
            functools.partial(libraries.probe, part, build, loaded.get(part))
        )
        for part in libraries.PARTS
    }
    faults = build.faults()
    found = {part: wait() for part, wait in probes.items()}
    found["nccl"] = cuda.judged_against_driver(found["nccl"], found["cuda"], torch)
    here = {
        name: frameworks.framework_status(name, installed.get(name), build.has(name.lower()))
        for name in frameworks.MODULES
    }
    here["Shared memory"] = status(detail=f"{_core.best_cpu_kernels()} kernels")
    here |= libraries.library_statuses(found, build)
    trials = run_trials(installed, here) if with_trials else {}
    return Report(
        format=FORMAT,
        version=horovod.__version__,
        available=build.available(),
        built_with=build.built_with(),
        not_built=build.not_built(),
        installation=faults,
        here=here,
        cuda=cuda.Survey(build, found["cuda"], found["nccl"], installed, toolkits()).section(),
        trials=trials,
    )


def answer(with_trials: bool) -> None:
    """For a launcher on another host."""
    print(f"\n{children.ANSWER_MARK}{json.dumps(gather(with_trials))}")
