"""TensorFlow Recommenders Addons, in the environment that `make test-dependants` gives it."""

import pytest

from environments import output_of
from harness import ROOT, lines_of

BIN = ROOT / "build" / "dependants" / "recommenders_addons" / "bin"
PROGRAM = ROOT / "tests" / "dependants" / "programs" / "recommenders_addons.py"


@pytest.mark.parametrize("way", ["wrapped", "synchronous"])
def test_a_sharded_dynamic_embedding_trains_like_one_process(way):
    output = output_of(BIN / "horovodrun", "-np", 2, BIN / "python", PROGRAM, way)
    for rank in (0, 1):
        *_, difference, _, spread = lines_of(output, rank)[-1].split()
        assert float(difference) < 1e-5 < 0.01 < float(spread)
