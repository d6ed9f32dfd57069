"""Looks for cliffs: times every collective at many sizes, beside Open MPI and torch's Gloo.

It prints the ratio of our time to each peer's, and the steepest growth of our time with the size.
Then it times growing numbers of tensors.
"""

import argparse
import csv
import itertools
import json
import math
import os
import statistics
import sys
from pathlib import Path

from ratio_plot import LABELS, PEERS, plot_ratios
from run import GLOO, MPI, OURS, Team, on_open_mpi, on_ranks, print_rows, progress_bar, started
from workloads import MANY

from horovod.runner.benchmark.plot import plot

COLLECTIVES = ["allreduce", "allgather", "broadcast", "alltoall", "reducescatter"]
DTYPES = ["float32", "bfloat16"]
SIZES = [4, 1 << 10, 1 << 16, 1 << 20, 1 << 24, 1 << 27, 1 << 30]
WORKER = "sweep_worker.py"
SECONDS_PER_TURN = 0.015
# From this size on, a contender has one turn and then frees its memory.
LARGE = 1 << 26

Times = dict[str, float]  # By contender.
Results = dict[tuple[int, str, str], dict[int, Times]]  # By ranks, collective, dtype; and size.


def name_of(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def measure(teams: dict[str, Team], case: str, size: int) -> Times:
    rounds: dict[str, list[float]] = {name: [] for name in teams}
    samples = {}
    for name, team in teams.items():
        seconds = team.measure(case, 1)
        if size >= LARGE:
            rounds[name].append(team.measure(case, 1 if size == max(SIZES) else 3))
            team.measure("broadcast float32 4", 1)
        samples[name] = max(1, min(50, round(SECONDS_PER_TURN / (16 * seconds))))
    for name in list(teams) * 5 if size < LARGE else ():
        rounds[name].append(teams[name].measure(case, samples[name]))
    return {name: statistics.median(times) for name, times in rounds.items()}


def sweep(arguments: argparse.Namespace) -> Results:
    results: Results = {}
    kinds = list(itertools.product(arguments.collectives, arguments.dtypes))
    for ranks in arguments.ranks:
        commands = {
            OURS: on_ranks("Horovod", size=ranks, worker=WORKER),
            MPI: on_open_mpi(size=ranks, worker=WORKER),
            GLOO: on_ranks("TorchGloo", size=ranks, worker=WORKER),
        }
        with started(commands, size=ranks) as teams, progress_bar() as bar:
            # A rank has an input and an output, and the peers make up to two copies besides.
            room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (5 * ranks)
            if sizes := [name_of(size) for size in arguments.sizes if size > room]:
                print(f"{ranks} ranks: no memory for {', '.join(sizes)}", file=sys.stderr)
            for collective, dtype in bar.track(kinds, description=f"{ranks} ranks"):
                results[ranks, collective, dtype] = {
                    size: measure(teams, f"{collective} {dtype} {size}", size)
                    for size in arguments.sizes
                    if size <= room
                }
    return results


def steepest(times: dict[int, Times]) -> str:
    """The largest factor by which our time grows when the size grows tenfold."""
    pairs = itertools.pairwise(times.items())
    growths = [
        (b[OURS] / a[OURS]) ** (1 / math.log10(big / small)) for (small, a), (big, b) in pairs
    ]
    return f"{max(growths):.0f}" if growths else ""


def print_table(results: Results, sizes: list[int]) -> None:
    def cell(times: Times | None) -> str:
        return (
            " / ".join(f"{times[OURS] / times[peer]:.2f}" for peer in (MPI, GLOO)) if times else ""
        )

    rows = [
        [*map(str, key), *(cell(times.get(size)) for size in sizes), steepest(times)]
        for key, times in results.items()
    ]
    print("Our time as a ratio of Open MPI's / of torch Gloo's:\n")
    print_rows(["ranks", "collective", "dtype", *map(name_of, sizes), "growth"], rows)


def write_ratios(results: Results, sizes: list[int], path: Path) -> None:
    with path.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*LABELS, *map(name_of, sizes)])
        for key, times in results.items():
            for label, peer in zip(PEERS, (MPI, GLOO), strict=True):
                ratios = {size: f"{one[OURS] / one[peer]:.2f}" for size, one in times.items()}
                writer.writerow([*key, steepest(times), label, *map(ratios.get, sizes)])


def time_many(ranks: int) -> list[str]:
    with started({OURS: on_ranks("Horovod", size=ranks)}, size=ranks) as teams:
        times = [teams[OURS].measure(name, 7) for name in MANY]
    growth = max(later / earlier for earlier, later in itertools.pairwise(times))
    return [str(ranks), *(f"{seconds * 1e3:,.2f} ms" for seconds in times), f"{growth:.0f}"]


def draw(results: Results) -> str:
    (ranks, collective, dtype), times = next(iter(results.items()))
    series = {
        name.removesuffix(" / DDP"): [(size, one[name] * 1e6) for size, one in times.items()]
        for name in (OURS, MPI, GLOO)
    }
    return plot(series, f"{collective} of {dtype} on {ranks} ranks; lower is better", "time (µs)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=int, nargs="+", default=[2, 3, 4, 8])
    add("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    add("--sizes", type=int, nargs="+", default=SIZES, metavar="BYTES")
    add("--json", type=Path, help="Also write every time there, in seconds.")
    add("--plot", type=Path, help="Draw the first row's times there, as SVG.")
    add("--ratios", type=Path, help="Write the ratios there as CSV, and plot them beside it.")
    arguments = parser.parse_args()
    results = sweep(arguments)
    print_table(results, arguments.sizes)
    print()
    print_rows(["ranks", *MANY, "growth"], [time_many(ranks) for ranks in arguments.ranks])
    if arguments.json:
        arguments.json.write_text(json.dumps([[*key, times] for key, times in results.items()]))
    if arguments.plot:
        arguments.plot.write_text(draw(results))
    if arguments.ratios:
        write_ratios(results, arguments.sizes, arguments.ratios)
        plot_ratios(arguments.ratios)


if __name__ == "__main__":
    main()
