"""Lightning 1.9's HorovodStrategy on 2 ranks, against its plain Trainer on the joint batch."""

import pytest
import torch

from environments import output_of
from harness import ROOT

BIN = ROOT / "build" / "dependants" / "lightning" / "bin"
PROGRAM = [BIN / "python", ROOT / "tests" / "dependants" / "programs" / "lightning_fit.py"]
CASES = [
    "a scheduler for each step",
    "a scheduler on a metric",
    "accumulation",
    "clipping",
    "clipping after a short accumulation",
    "checkpoints",
    "uneven data",
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    output_of(BIN / "horovodrun", "-np", 2, *PROGRAM, folder)
    output_of(*PROGRAM, folder, "--joint")
    return [torch.load(folder / f"{name}.pt") for name in (0, 1, "joint")]


@pytest.mark.parametrize("case", CASES)
def test_it_trains_like_one_process(results, case):
    first, second, joint = (one[case] for one in results)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, joint, rtol=1e-9, atol=1e-9)
