"""Where the reports of several hosts differ."""

from typing import TypedDict

from horovod.runner.check_build.facts import FORMAT, Finding, Report
from horovod.runner.check_build.layout import Row, remedy, table
from horovod.runner.check_build.text import FINDING_TITLES, describe, report_text

# The paragraphs that a report has on one subject.
_Value = tuple[str, ...]
_WIDEST_NAMES = 30


class HostGroup(TypedDict):
    hosts: list[str]
    lines: list[str]


class Comparison(TypedDict):
    format: int
    hosts: dict[str, Report]
    unchecked: dict[str, str]  # Why each of these has no report.
    differences: dict[str, list[HostGroup]]  # By subject, the largest group first.


def _findings(findings: list[Finding]) -> _Value:
    return tuple(text for one in findings for text in (one["problem"], remedy(one["remedy"])))


def _subjects(report: Report) -> dict[str, _Value]:
    found = {"Faults of the installation": _findings(report["installation"])}
    found |= {f"Build of {name}": (f"with {one}",) for name, one in report["built_with"].items()}
    found |= {
        f"Build of {name}": (f"not built: {why}",) for name, why in report["not_built"].items()
    }
    for name, status in report["here"].items():
        verdict = "usable" if status["usable"] else f"not usable: {status['problem']}"
        found[name] = verdict, describe(status), remedy(status["remedy"])
    for name, row in report["cuda"]["versions"].items():
        if name != "driver":  # The driver's status already has its version.
            found[f"CUDA of {name}"] = (f"{row['cuda'] or 'none'} ({row['detail']})",)
    for kind in ("running", "compiling"):
        findings = [one for one in report["cuda"]["findings"] if one["matters_for"] == kind]
        found[FINDING_TITLES[kind]] = _findings(findings)
    for name, trial in report["trials"].items():
        found[f"Trial, {name}"] = trial["outcome"], trial["detail"], remedy(trial["remedy"])
    return found


def _grouped(values: dict[str, _Value]) -> list[HostGroup]:
    hosts: dict[_Value, list[str]] = {}
    for host, value in values.items():
        hosts.setdefault(tuple(filter(None, value)), []).append(host)
    groups = [HostGroup(hosts=names, lines=list(value)) for value, names in hosts.items()]
    return sorted(groups, key=lambda group: -len(group["hosts"]))


def compare(reports: dict[str, Report], unchecked: dict[str, str]) -> Comparison:
    known = {host: _subjects(report) for host, report in reports.items()}
    differences = {}
    for subject in dict.fromkeys(subject for one in known.values() for subject in one):
        groups = _grouped({host: one.get(subject, ()) for host, one in known.items()})
        if len(groups) > 1:
            differences[subject] = groups
    return Comparison(format=FORMAT, hosts=reports, unchecked=unchecked, differences=differences)


def _rows(groups: list[HostGroup]) -> list[Row]:
    rows: list[Row] = []
    for group in groups:
        names, lines = ", ".join(group["hosts"]), group["lines"] or ["nothing"]
        if len(names) > _WIDEST_NAMES and len(group["hosts"]) > 1:
            names, lines = f"{len(group['hosts'])} hosts", [*lines, f"({names})"]
        rows.append(([names], lines))
    return rows


def comparison_text(comparison: Comparison) -> str:
    reports, unchecked = comparison["hosts"], comparison["unchecked"]
    if len(reports) == 1 and not unchecked:
        return report_text(*reports.values())
    verdict = "they differ" if comparison["differences"] else "they do not differ"
    lines = [f"Checked {len(reports)} of {len(reports) + len(unchecked)} hosts"]
    lines[0] += f", and {verdict}." if len(reports) > 1 else "."
    lines += table(
        "Not checked", _rows(_grouped({name: (why,) for name, why in unchecked.items()}))
    )
    for subject, groups in comparison["differences"].items():
        lines += table(subject, _rows(groups))
    if reports:
        lines += ["", "For the whole report of one host, run `horovodrun --check-build -H HOST`."]
    return "\n".join(lines)
