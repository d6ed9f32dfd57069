"""horovod-benchmark's check, arithmetic, flags and plot, with no job."""

import math
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from horovod.runner.benchmark import command
from horovod.runner.benchmark.dtypes import DTYPES
from horovod.runner.benchmark.options import parse
from horovod.runner.benchmark.plot import plot
from horovod.runner.benchmark.records import OPS, Row
from horovod.runner.benchmark.reference_data import ReferenceData, rounds_needed

CASES = [(name, op) for name in DTYPES for op in OPS if op != "average" or DTYPES[name].is_float]
STEPS = {"min": torch.minimum, "max": torch.maximum, "product": torch.mul}


def pose(name, op, ranks, count, turn):
    """Rank 0's puzzle, and every rank's input."""
    puzzles = [ReferenceData(DTYPES[name], op, rank, ranks, count, turn) for rank in range(ranks)]
    inputs = [torch.empty(count, dtype=getattr(torch, name)) for _ in puzzles]
    for puzzle, tensor in zip(puzzles, inputs, strict=True):
        puzzle.write_input(memory_of(tensor))
    return puzzles[0], inputs


def memory_of(tensor):
    return memoryview(tensor.view(torch.uint8).numpy())


def reduce(op, inputs, ranks):
    """As NCCL does: it rounds at each step, and scales an average's terms."""
    if op == "average":
        inputs = [one * torch.tensor(1 / ranks, dtype=one.dtype) for one in inputs]
    result = inputs[-1].clone()
    for one in reversed(inputs[:-1]):
        result = STEPS.get(op, torch.add)(result, one)
    return result


@pytest.mark.parametrize(("name", "op"), CASES)
@pytest.mark.parametrize(("ranks", "count"), [(3, 300), (10, 1)])
def test_the_right_result_passes_and_one_without_any_rank_does_not(name, op, ranks, count):
    missed = set()
    for turn in range(rounds_needed(op, ranks, count)):
        puzzle, inputs = pose(name, op, ranks, count, turn)
        assert puzzle.count_wrong(memory_of(reduce(op, inputs, ranks))) == 0
        for rank in range(ranks):
            without = reduce(op, inputs[:rank] + inputs[rank + 1 :], ranks)
            missed |= {rank} if puzzle.count_wrong(memory_of(without)) else set()
    assert missed == set(range(ranks))


@pytest.mark.parametrize("name", ["bfloat16", "int8"])
def test_more_ranks_than_a_dtype_can_count(name):
    puzzle, inputs = pose(name, "sum", 300, 38, 0)
    assert puzzle.count_wrong(memory_of(reduce("sum", inputs, 300))) == 0
    for twice in (0, 150, 299):
        assert puzzle.count_wrong(memory_of(reduce("sum", [*inputs, inputs[twice]], 300))) > 0


@pytest.mark.parametrize("name", ["float32", "bfloat16", "uint8"])
def test_stale_misplaced_and_slightly_wrong_results_are_counted(name, monkeypatch):
    count = 4096
    monkeypatch.setattr("horovod.runner.benchmark.reference_data._BLOCK", count // 2)
    puzzle, inputs = pose(name, "sum", 2, count, 1)
    right = reduce("sum", inputs, 2)
    stale = reduce("sum", pose(name, "sum", 2, count, 0)[1], 2)
    for wrong in (stale, right.roll(256), right.roll(count // 2)):
        differing = int((wrong != right).sum())
        assert puzzle.count_wrong(memory_of(wrong)) == differing > 0.9 * count
    assert puzzle.count_wrong(memory_of(torch.zeros_like(right))) == count
    memory_of(right)[-DTYPES[name].size] ^= 1
    assert puzzle.count_wrong(memory_of(right)) == 1


def test_an_average_that_is_nan_is_wrong():
    puzzle, inputs = pose("float16", "average", 3, 10, 0)
    assert puzzle.count_wrong(memory_of(inputs[0] * math.nan)) == 10


def test_bandwidths_are_of_the_slowest_rank():
    row = Row(4 * 10**9, [1.0, 2.0, 0.5, 1.0], [0] * 4)
    assert (row.time, row.algorithm_bandwidth, row.bus_bandwidth) == (2, 2, 3)


def test_our_flags_are_told_from_horovodruns():
    plan, _, flags = parse(
        ["-np", "4", "-n", "7", "-p", "22", "-b", "1K", "-e", "1MiB", "-f", "32"]
    )
    assert (plan.sizes, plan.iterations) == ([1024, 32768, 1048576], 7)
    assert flags == ["-np", "4", "-p", "22"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-e lots", "'lots' is not a size"),
        ("-b 0", "'0' is not a size"),
        ("-b 6", "a multiple of 4"),
        ("-b 2M -e 1M", "less than the smallest size, 2 MiB"),
        ("-f 1", "at least 2"),
        ("-n 0", "at least 1"),
        ("-d int8 -o average", "truncates"),
        ("--plot a.png", "end its name in .svg"),
        ("-H a:2", "needs -np"),
        ("-np 2 --iters 3", "'--iters' is not a flag"),
        ("-np 2 train.py", "'train.py' is not a flag"),
        ("-np 2 --ssh-port", "expected one argument"),
        ("-np 2 --min-np 1", "a fixed number of ranks"),
        ("-np 2 --json absent/a.json", "there is no folder 'absent'"),
    ],
)
def test_bad_flags(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(command.main(flags.split()))
    assert message in capsys.readouterr().err


def test_the_plots_axes_are_logarithmic():
    points = [(4, 0.1), (64, 1), (1024, 10)]
    svg = ElementTree.fromstring(plot({"a <b> & c": points}, "title", "GB/s"))
    assert {"a <b> & c", "4 B", "1 KiB", "0.1", "10", "GB/s"} <= set(svg.itertext())
    places = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in svg.findall("{*}circle")]
    first, second = np.diff(places, axis=0)
    assert first == pytest.approx(second)
    assert first[0] > 0 > first[1]


@pytest.mark.parametrize("points", [[], [(4, 0)], [(0, 1)], [(4, math.nan)]])
def test_what_log_axes_cannot_show_is_refused(points):
    with pytest.raises(ValueError, match="only positive numbers"):
        plot({"a": points}, "", "")
