"""Prints, as JSON, what programs can rely on in the installed package.

For a release: `python tests/released/surface.py > tests/released/VERSION/surface.json`.
"""

import argparse
import importlib
import inspect
import json
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2] / "tools"))
import api_page

import horovod.runner.launch
from horovod.common import _core

HOROVODRUN = [sys.executable, "-m", "horovod.runner.launch"]
# Horovod has these modules, so scripts import from them, though the manual gives other paths.
ALSO = {
    "horovod.runner": ["run"],
    "horovod.runner.launch": ["run_commandline"],
    "horovod.runner.elastic.discovery": ["FixedHosts", "HostDiscovery", "HostDiscoveryScript"],
    "horovod.ray.runner": ["Coordinator", "MiniSettings", "RayExecutor"],
    "horovod.ray.utils": ["detect_nics", "nics_to_env_var"],
    "horovod.ray.elastic": ["ElasticRayExecutor", "RayHostDiscovery", "TestDiscovery"],
    "horovod.common.util": ["gloo_built", "mpi_built", "nccl_built"],
    "horovod.common.process_sets": ["ProcessSet", "add_process_set", "global_process_set"],
    "horovod.torch.elastic.sampler": ["ElasticSampler"],
    "horovod.torch.compression": ["Compression", "Compressor"],
    "horovod.torch.functions": ["broadcast_optimizer_state", "broadcast_parameters"],
    "horovod.torch.optimizer": ["DistributedOptimizer"],
    "horovod.torch.sync_batch_norm": ["SyncBatchNorm"],
}
WHOLE = ("horovod.torch.mpi_ops", "horovod.tensorflow.mpi_ops")


def describe_default(value):
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    is_plain = isinstance(value, bool | int | float | str | tuple | list | dict | None)
    return repr(value) if is_plain else f"a {type(value).__name__}"


def parameters_of(function):
    """Each as in a signature, such as "*args", "name" or "name=None"; "*" is before keywords."""
    words = []
    for one in inspect.signature(function).parameters.values():
        if one.kind == one.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        default = "" if one.default is one.empty else f"={describe_default(one.default)}"
        words.append(stars + one.name + default)
    return ", ".join(words)


def members_of(name, kind):
    for base in reversed(kind.__mro__):
        for member in vars(base) if base.__module__.startswith("horovod") else ():
            value = getattr(kind, member, None)
            if not member.startswith("_") or member == "__init__":
                yield f"{name}.{member}", parameters_of(value) if inspect.isroutine(value) else None


def python_names():
    """A function's parameters, a number's value, or else None; by dotted name."""
    modules = {name: importlib.import_module(name) for name in (*api_page.MODULES, *ALSO, *WHOLE)}
    found = {}
    for path, module in modules.items():
        is_listed = path in api_page.MODULES or path in WHOLE
        for name in [*(api_page.public_names(module) if is_listed else ()), *ALSO.get(path, ())]:
            value, dotted = getattr(module, name), f"{path}.{name}"
            found[dotted] = int(value) if isinstance(value, int) else None
            if inspect.isclass(value):
                found |= members_of(dotted, value)
                if issubclass(value, BaseException):
                    found |= {f"{dotted} is a {base.__name__}": None for base in value.__mro__[1:]}
            elif callable(value):
                found[dotted] = parameters_of(value)
    for function, result in api_page.RESULTS.items():
        module, _, name = result.rpartition(".")
        found |= members_of(f"{function}()", getattr(importlib.import_module(module), name))
    return found


def flags():
    """How many values each of horovodrun's flags takes."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=StopIteration
    )
    with stop as parse:
        try:
            horovod.runner.launch.main([])
        except StopIteration:
            actions = parse.call_args.args[0]._option_string_actions
    return {flag: 1 if one.nargs is None else one.nargs for flag, one in actions.items()}


def settings():
    found = {}
    for one in _core.settings():
        found[one.variable] = f"{one.type}, by default {one.default!r}"
        # hvd_parse_setting() gives a choice's position.
        found |= {f"{one.variable}={word}": at for at, word in enumerate(one.choices.split())}
        found |= {f"{one.variable} by {flag}": True for flag in one.flags.split()}
        found |= {f"{one.variable} by {flag}": False for flag in one.negated_flags.split()}
        if one.config_key:
            found[f"{one.variable} by key"] = one.config_key
    return found


def output_of(*arguments):
    environment = {name: value for name, value in os.environ.items() if "HOROVOD" not in name}
    return subprocess.check_output([*HOROVODRUN, *arguments], env=environment, timeout=120).decode()


def rank_variables():
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "HOSTNAME")
    lines = output_of("-np", "2", "printenv", *(f"HOROVOD_{name}" for name in names)).splitlines()
    return dict(zip(names, (line for line in lines if line.startswith("[1]")), strict=True))


def json_shape(value, path):
    """The type at each path. Lists, and the parts that a build lacks, depend on the machine."""
    found = {path: type(value).__name__}
    if isinstance(value, dict) and not path.endswith("not_built"):
        for key, inner in value.items():
            found |= json_shape(inner, f"{path}/{key}")
    return found


def surface():
    points = distribution("horovod-ng").entry_points
    return {
        "python": python_names(),
        "flags": flags(),
        "settings": settings(),
        "rank variables": rank_variables(),
        "check-build": json_shape(json.loads(output_of("--check-build", "--json")), ""),
        "entry points": dict.fromkeys(f"{point.group} {point.name}" for point in points),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0, sort_keys=True))
