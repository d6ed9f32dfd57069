"""The `horovod-benchmark` command."""

import signal
import sys
from collections.abc import Sequence

from horovod.common import basics
from horovod.common.exceptions import HorovodInternalError
from horovod.runner.benchmark import started
from horovod.runner.benchmark.options import Outputs, complain, parse
from horovod.runner.benchmark.records import Plan
from horovod.runner.benchmark.report import Report
from horovod.runner.benchmark.sweep import sweep


def _start_a_job(plan: Plan, outputs: Outputs, flags: Sequence[str]) -> int:
    spec = started.specify(plan, flags)
    report = Report(plan, outputs)
    with report.showing_progress():
        result = started.run(spec, report.add)
    is_correct = report.finish()
    complain(result.message)
    return result.status or int(not is_correct)


def _run_in_place(plan: Plan, outputs: Outputs) -> int:
    findings = sweep(plan)
    cluster = next(findings)
    if basics.rank() != 0:
        # Only rank 0 fails for a wrong result, or a launcher might end it before its report.
        list(findings)
        return 0
    if basics.size() == 1:
        complain("warning: a lone rank exchanges nothing; pass -np 2 or more")
    report = Report(plan, outputs)
    report.add(cluster)
    try:
        with report.showing_progress():
            for row in findings:
                report.add(row)
    finally:
        is_correct = report.finish()
    return int(not is_correct)


def main(argv: Sequence[str] | None = None) -> int:
    plan, outputs, flags = parse(argv)
    try:
        return _start_a_job(plan, outputs, flags) if flags else _run_in_place(plan, outputs)
    except ValueError as error:
        complain(str(error))
        return 2
    except (OSError, HorovodInternalError) as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        complain("stopped by SIGINT")
        return 128 + signal.SIGINT


def run_commandline() -> None:
    sys.exit(main())
