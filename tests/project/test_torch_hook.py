"""Whatever goes wrong in our hook, `import torch` works, and so do PyTorch's own back ends."""

import os
import sys

import pytest

from harness import slow, succeed

# A stand-in for a later PyTorch, in one of whose modules a name has changed.
RENAMED = """
from importlib.machinery import SourceFileLoader
original = SourceFileLoader.get_code
def get_code(self, name):
    if name != {module!r}:
        return original(self, name)
    return compile(self.get_source(name).replace({old!r}, {new!r}), self.path, "exec")
SourceFileLoader.get_code = get_code
"""
USE = """
import torch.distributed as dist
def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except RuntimeError as error:
        return error
print(refusal(dist.init_process_group, "horovod"))
print(refusal(dist.init_process_group, backend="cpu:horovod,cuda:nccl"))
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(refusal(dist.new_group, [0], backend="horovod"))
dist.barrier(dist.new_group([0]))
"""
LAUNCHED = {"HOROVOD_RANK": "0", "HOROVOD_TORCHRUN_VARIABLES": "1"}


@pytest.mark.parametrize(
    ("before", "variables", "cause"),
    [
        (
            RENAMED.format(
                module="torch.distributed.rendezvous", old="_rendezvous_handlers", new="_handlers"
            ),
            {},
            "_rendezvous_handlers",
        ),
        slow(
            RENAMED.format(
                module="torch.distributed.distributed_c10d", old="extended_api", new="wide_api"
            ),
            {},
            "extended_api",
        ),
        slow("", LAUNCHED | {"HOROVOD_TORCHRUN_VARIABLES": "perhaps"}, "'perhaps'"),
        slow("import sys; sys.modules['horovod.common._core'] = None", LAUNCHED, "common._core"),
    ],
    ids=["private name", "changed argument", "bad value", "broken installation"],
)
def test_a_failure_is_raised_on_first_use(before, variables, cause):
    environment = os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"}
    lines = succeed(sys.executable, "-c", before + USE, env=environment, timeout=120).splitlines()
    refusals = [line for line in lines if "could not be set up" in line]
    assert len(refusals) == 3, lines
    assert all(cause in line for line in refusals)
