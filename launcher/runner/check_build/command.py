"""From the command line to the printed report."""

import argparse
import json
import os
import signal
import sys

from horovod.runner.base.job_result import JobResult
from horovod.runner.check_build.comparison import compare, comparison_text
from horovod.runner.check_build.gather import gather
from horovod.runner.check_build.remote_reports import collect_reports
from horovod.runner.check_build.text import report_text
from horovod.runner.cli.arguments import settings_of
from horovod.runner.job.job_spec import JobSpec
from horovod.runner.placement.hosts import listed_hosts
from horovod.runner.process import descriptors


def check_build(arguments: argparse.Namespace) -> JobResult:
    """Succeeds whatever a report says, as in Horovod, but fails if a host gives no report."""
    descriptors.fill_standard_descriptors()
    os.environ.update(settings_of(arguments) | arguments.variables)  # As ranks would have them.
    result = JobResult()
    if arguments.hosts is None and arguments.hostfile is None:
        report = gather(arguments.verbose)
        text = json.dumps(report, indent=2) if arguments.json else report_text(report)
    else:
        spec = JobSpec(
            [],
            listed_hosts(arguments.hosts, arguments.hostfile),
            verbose=arguments.verbose,
            ssh_port=arguments.ssh_port,
            ssh_identity_file=arguments.ssh_identity_file,
        )
        comparison = compare(*collect_reports(spec))
        text = json.dumps(comparison, indent=2) if arguments.json else comparison_text(comparison)
        if comparison["unchecked"]:
            result = JobResult(1, f"could not check {', '.join(comparison['unchecked'])}")
    try:
        print(text, flush=True)
    except BrokenPipeError:  # As after `| grep -q`. Python must not try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return JobResult(128 + signal.SIGPIPE)
    return result
