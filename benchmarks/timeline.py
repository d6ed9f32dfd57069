"""What the timeline adds to a training step. Run it under `horovodrun -np 2`.

The same ranks alternate between training with and without it. A turn is long enough to include
writing the file.
"""

import statistics
import tempfile

from contenders import Horovod
from run import describe, print_rows
from workloads import TRAININGS, Training

import horovod.torch as hvd

ROUNDS = 60
SECONDS_PER_TURN = 0.4


def time_turns(training: Training, path: str) -> dict[bool, list[float]]:
    """The time of a step in each round, without the timeline and with it."""
    samples = hvd.broadcast_object(max(1, round(SECONDS_PER_TURN / (4 * training.sample()))))
    times: dict[bool, list[float]] = {False: [], True: []}
    for number in range(ROUNDS):
        for is_on in (False, True) if number % 2 else (True, False):
            if is_on:
                hvd.start_timeline(path, mark_cycles=True)
            times[is_on].append(statistics.mean(training.sample() for _ in range(samples)))
            hvd.stop_timeline()
    return times


def main() -> None:
    contender, rows = Horovod(), []
    for name in TRAININGS:
        with tempfile.NamedTemporaryFile() as file:
            times = time_turns(Training(contender, name), file.name)
        costs = [on / off - 1 for off, on in zip(times[False], times[True], strict=True)]
        low, median, high = statistics.quantiles(costs, n=4)
        cost = f"{median:+.1%} ±{(high - low) / 2:.1%}"
        rows.append([name, describe(times[False]), describe(times[True]), cost, "3%"])
    if hvd.rank() == 0:
        print_rows(["workload", "without", "with the timeline", "cost", "target"], rows)


if __name__ == "__main__":
    main()
