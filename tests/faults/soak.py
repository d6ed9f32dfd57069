"""Kills or freezes a rank at a random moment in each of many jobs, and reports what came of it.

`make soak` runs it. It fails if a job hangs, gives a wrong sum, names another rank, or leaves
anything behind.
"""

import argparse
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil

from faults.calls import calls_into
from faults.jobs import SETUPS, SIZE, Job

program = calls_into("faults.programs.soak")

LIMIT = 2  # Seconds without a heartbeat.
SECONDS_PER_JOB = 60


@dataclass
class Result:
    fault: str
    problems: list = field(default_factory=list)
    delays: list = field(
        default_factory=list
    )  # From when it could be known, to a survivor's error.
    silent: int = 0  # Survivors that the launcher ended before they raised.
    seconds_to_end: float = 0.0


def try_job(seed):
    generator = random.Random(seed)
    name, victim = generator.choice(list(SETUPS)), generator.randrange(SIZE)
    number = generator.choice([signal.SIGKILL, signal.SIGSTOP])
    result = Result("killed" if number == signal.SIGKILL else "frozen")
    flags = ["--gloo-timeout-seconds", LIMIT]
    with Job(program("live_through_every_moment", seed), *flags, setup=SETUPS[name]) as job:
        process = job.await_ranks("started")[victim]
        time.sleep(generator.uniform(0, 1.5))
        fault = time.monotonic()
        try:
            process.send_signal(number)
            status = job.launcher.wait(SECONDS_PER_JOB)
        except (subprocess.TimeoutExpired, psutil.Error) as error:
            result.problems.append(f"it hung, or ended by itself: {error}")
            status = None
        result.seconds_to_end = time.monotonic() - fault
        if status is not None and (left := job.leftovers()):
            result.problems.append(f"it left {left}")
    blamed = rf"(^|: )rank {victim} on "
    if status == 0 or (status and not re.search(blamed, job.verdict)):
        result.problems.append(f"the launcher said, with status {status}: {job.verdict}")
    result.problems += re.findall("WRONG.*", job.stdout)
    for rank in set(range(SIZE)) - {victim}:
        errors = job.said(rank, "raised")
        result.silent += not errors
        for moment, _, message in (error.partition(" ") for error in errors[:1]):
            result.delays.append(float(moment) - fault - LIMIT * (number == signal.SIGSTOP))
            if not re.search(blamed, message):
                result.problems.append(f"rank {rank} said: {message}")
    for problem in result.problems:
        print(f"seed {seed}, {name}, rank {victim} {result.fault}: {problem}", file=sys.stderr)
    return result


def soak(seeds, at_once=1):
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(try_job, seeds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=2)
    arguments = parser.parse_args()
    first = arguments.first_seed
    results = soak(range(first, first + arguments.jobs), arguments.at_once)
    print(
        "| a rank is | jobs | that went wrong | survivors that raised | after, median and most |",
        end="",
    )
    print(" the job ended after, at most |\n" + "| --- " * 6 + "|")
    for fault in sorted({result.fault for result in results}, reverse=True):
        own = [result for result in results if result.fault == fault]
        delays = [delay for result in own for delay in result.delays]
        print(
            f"| {fault} | {len(own)} | {sum(bool(result.problems) for result in own)} "
            f"| {len(delays)} of {len(delays) + sum(result.silent for result in own)} "
            f"| {statistics.median(delays):.2f} s, {max(delays):.2f} s "
            f"| {max(result.seconds_to_end for result in own):.1f} s |"
        )
    return int(any(result.problems for result in results))


if __name__ == "__main__":
    sys.exit(main())
