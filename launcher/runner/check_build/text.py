"""One host's report, for people. Its first three lists are Horovod's, which scripts read."""

from horovod.runner.check_build.facts import Finding, Report, Status
from horovod.runner.check_build.layout import Row, remedy, table

FINDING_TITLES = {
    "running": "Matters for running",
    "compiling": "Matters only for compiling extensions, such as apex or PyG",
    "nothing": "Needs no action",
}


def describe(status: Status) -> str:
    return ", ".join(filter(None, (status["version"], status["detail"], status["path"])))


def _findings(findings: list[Finding]) -> list[Row]:
    return [(["*"], [one["problem"], remedy(one["remedy"])]) for one in findings]


def report_text(report: Report) -> str:
    lines = [f"Horovod v{report['version']}:"]
    for key, ticks in report["available"].items():
        lines += ["", f"Available {key.replace('_', ' ').title()}:"]
        lines += [f"    [{'X' if tick else ' '}] {name}" for name, tick in ticks.items()]
    lines += table("Faults of this installation", _findings(report["installation"]))
    versions = ", ".join(" ".join(pair) for pair in report["built_with"].items())
    lines += table("Built with", [([], [versions])] if versions else [])
    lines += table("Not built", [([name], [why]) for name, why in report["not_built"].items()])
    statuses: list[Row] = [
        (
            [name, "yes" if one["usable"] else "no"],
            [describe(one), one["problem"], remedy(one["remedy"])],
        )
        for name, one in report["here"].items()
    ]
    lines += table("Usable on this host", statuses)
    cuda = report["cuda"]
    rows: list[Row] = [
        ([name, one["cuda"] or "-"], [one["detail"]]) for name, one in cuda["versions"].items()
    ]
    lines += table("CUDA versions", rows)
    for kind, title in FINDING_TITLES.items():
        lines += table(title, _findings([f for f in cuda["findings"] if f["matters_for"] == kind]))
    trials: list[Row] = [
        ([name, one["outcome"]], [one["detail"], remedy(one["remedy"])])
        for name, one in report["trials"].items()
    ]
    return "\n".join(lines + table("Trials", trials))
