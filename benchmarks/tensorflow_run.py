"""Times the TensorFlow adapter beside its peers, on two ranks, by run.py's method."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from run import ALONE, HOROVOD, OURS, Team, describe, median_ratio, print_rows

MIRRORED = "MultiWorkerMirroredStrategy"
# The targets: our highest allowed time, as a ratio of each peer's.
TARGETS = {"resnet50": {HOROVOD: 0.35}, "keras-fit": {HOROVOD: 0.85, MIRRORED: 1.0}}
SAMPLES_PER_TURN = {"resnet50": 5, "keras-fit": 1}


def commands(ours: Path, theirs: Path) -> dict[str, list[str]]:
    worker = str(Path(__file__).with_name("tensorflow_worker.py"))
    horovodrun = [str(ours / "horovodrun"), "-np", "2", str(ours / "python"), worker]
    mpirun = [str(theirs / "mpirun"), "-bind-to", "core", "-np", "2", str(theirs / "python")]
    return {
        OURS: [*horovodrun, "Horovod"],
        HOROVOD: [*mpirun, worker, "Horovod"],
        MIRRORED: [*horovodrun, "Mirrored"],
        ALONE: [*horovodrun, "NoExchange"],
    }


def compete(teams: dict[str, Team], workload: str, rounds: int) -> list[str]:
    names = [OURS, HOROVOD] if workload == "resnet50" else list(teams)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(1 + rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            seconds = teams[name].measure(workload, SAMPLES_PER_TURN[workload])
            times[name] += [seconds] if number > 0 else []  # The first round warms up.
    verdicts = []
    for peer, target in TARGETS[workload].items():
        ratio = median_ratio(times[OURS], times[peer])
        verdicts.append(
            f"{ratio:.2f} of {peer} ({target:g}{'' if ratio <= target else ', missed'})"
        )
    cells = [describe(times[name]) if name in times else "" for name in teams]
    return [workload, *cells, "; ".join(verdicts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ours", type=Path, help="An environment with horovod-ng and TensorFlow 2.15."
    )
    parser.add_argument("theirs", type=Path, help="A conda environment with Horovod 0.28.1 on it.")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2, for there to be a spread")

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        teams = {}
        found = commands(arguments.ours.resolve() / "bin", arguments.theirs.resolve() / "bin")
        for number, (name, command) in enumerate(found.items()):
            if not Path(command[0]).exists():
                sys.exit(f"{name} needs {command[0]}; `make bench-tensorflow` installs it")
            # MIRRORED is not suspended, or it would miss its heartbeats. It sleeps between turns.
            teams[name] = Team(command, folder / str(number), suspends=name != MIRRORED)
            stack.callback(teams[name].close)
            teams[name].connect()
        rows = [compete(teams, workload, arguments.rounds) for workload in TARGETS]
    print_rows(["workload", *teams, "ratio (target)"], rows)


if __name__ == "__main__":
    main()
