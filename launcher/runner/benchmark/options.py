"""horovod-benchmark's command line."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from horovod.common import _core
from horovod.runner.base.parse_util import quote, whole_number
from horovod.runner.benchmark.dtypes import DTYPES
from horovod.runner.benchmark.records import OPS, Plan
from horovod.runner.benchmark.units import parse_size, show_size

PROGRAM = "horovod-benchmark"


@dataclass(frozen=True)
class Outputs:
    plot: str | None
    json: str | None  # "-" is stdout.


def complain(text: str) -> None:
    for line in text.splitlines():
        print(f"{PROGRAM}: {line}", file=sys.stderr)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if (number := whole_number(text)) is None or number < least:
            raise argparse.ArgumentTypeError(
                f"{quote(text)} is not a whole number, at least {least}"
            )
        return number

    return read


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        usage=f"{PROGRAM} [-np N [horovodrun's flags]] [options]",
        description="Times and checks allreduce over a range of sizes. With -np it starts the job, "
        "and passes any flag that is not listed here to horovodrun. Without, it is one rank of a "
        "job that horovodrun, mpirun, srun or torchrun has started.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("where").add_argument
    add("-np", "--num-proc", type=_at_least(1), metavar="N", help="How many ranks to start.")
    add("-H", "--hosts", help="NAME:SLOTS for each host, separated by commas.")
    add("-hostfile", "--hostfile", metavar="FILE", help="A line of `NAME slots=N` for each host.")
    add(
        "--device", choices=("cpu", "cuda"), default="cpu",
        help="Where the data lies. cuda needs PyTorch. Default: cpu.",
    )  # fmt: skip
    add = parser.add_argument_group("what").add_argument
    add("-b", "--min-bytes", type=_size, metavar="SIZE", help="Default: one element.")
    add("-e", "--max-bytes", type=_size, metavar="SIZE", default="64M", help="Default: 64M.")
    add(
        "-f", "--factor", type=_at_least(2), metavar="N", default=2,
        help="From each size to the next. Default: 2.",
    )  # fmt: skip
    add("-d", "--dtype", choices=DTYPES, default="float32", help="Default: float32.")
    add("-o", "--op", choices=OPS, default="sum", help="Default: sum.")
    add("-n", "--iterations", type=_at_least(1), metavar="N", default=20, help="Default: 20.")
    add("-w", "--warmup", type=_at_least(0), metavar="N", default=5, help="Default: 5.")
    add = parser.add_argument_group("output").add_argument
    add("--json", metavar="FILE", help="Also write the figures as JSON. With -, to stdout.")
    add("--plot", metavar="FILE", default=f"{PROGRAM}.svg", help=f"Default: {PROGRAM}.svg.")
    add("--no-plot", dest="plot", action="store_const", const=None, help="Write no plot.")
    return parser


def _plan_of(given: argparse.Namespace) -> Plan:
    dtype = DTYPES[given.dtype]
    size = given.min_bytes or dtype.size
    if size % dtype.size:
        raise ValueError(
            f"--min-bytes is {size}; it must be a multiple of {dtype.size}, a {given.dtype}'s size"
        )
    if size > given.max_bytes:
        raise ValueError(
            f"--max-bytes is {show_size(given.max_bytes)}, which is less than the smallest size, "
            f"{show_size(size)}"
        )
    if given.op == "average" and not dtype.is_float:
        raise ValueError(f"an average of {given.dtype} truncates, which hides errors; use --op sum")
    sizes = []
    while size <= given.max_bytes:
        sizes.append(size)
        size *= given.factor
    return Plan(sizes, given.dtype, given.op, given.device, given.iterations, given.warmup)


def parse(argv: Sequence[str] | None) -> tuple[Plan, Outputs, list[str]]:
    """Also returns horovodrun's flags, if a job is to be started. Exits with 2 on a bad flag."""
    parser = _make_parser()
    given, others = parser.parse_known_args(argv)
    where = {"-np": given.num_proc, "-H": given.hosts, "-hostfile": given.hostfile}
    others[:0] = [word for flag, to in where.items() if to is not None for word in (flag, str(to))]
    if given.num_proc is None and others:
        parser.error(f"{quote(others[0])} is not a flag, or is one of horovodrun's and needs -np")
    if given.num_proc is not None and _core.has_launched_peers():
        parser.error("a launcher has started this as one of its ranks; leave out -np")
    if given.plot is not None and not given.plot.lower().endswith(".svg"):
        parser.error(f"--plot is {quote(given.plot)}; the plot is an SVG, so end its name in .svg")
    if given.json == "":
        parser.error("--json needs a file's name, or - for stdout")
    try:
        return _plan_of(given), Outputs(given.plot, given.json), others
    except ValueError as error:
        parser.error(str(error))
