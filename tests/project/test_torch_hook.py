"""Whatever goes wrong in our hook, `import torch` works, and so do PyTorch's own back ends."""

import os
import sys

import pytest

from harness import ROOT, slow, succeed

SCRIPT = ROOT / "tests/project/programs/broken_hook.py"
LAUNCHED = {"HOROVOD_RANK": "0", "HOROVOD_TORCHRUN_VARIABLES": "1"}


@pytest.mark.parametrize(
    ("before", "variables", "cause"),
    [
        (
            ["rename", "torch.distributed.rendezvous", "_rendezvous_handlers", "_handlers"],
            {},
            "_rendezvous_handlers",
        ),
        slow(
            ["rename", "torch.distributed.distributed_c10d", "extended_api", "wide_api"],
            {},
            "extended_api",
        ),
        slow([], LAUNCHED | {"HOROVOD_TORCHRUN_VARIABLES": "perhaps"}, "'perhaps'"),
        slow(["hide", "horovod.common._core"], LAUNCHED, "common._core"),
    ],
    ids=["private name", "changed argument", "bad value", "broken installation"],
)
def test_a_failure_is_raised_on_first_use(before, variables, cause):
    environment = os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"}
    lines = succeed(sys.executable, SCRIPT, *before, env=environment, timeout=120).splitlines()
    refusals = [line for line in lines if "could not be set up" in line]
    assert len(refusals) == 3, lines
    assert all(cause in line for line in refusals)
