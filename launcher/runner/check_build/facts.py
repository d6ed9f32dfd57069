"""The shape of a report. `--json` prints it as it is, and the text is made from it alone."""

import re
from typing import Literal, TypedDict

# Increased when a key is removed or changes its meaning.
FORMAT = 1


class Status(TypedDict):
    """Whether a part can be used on this host now. A text is empty if unknown or not needed."""

    usable: bool
    version: str
    detail: str
    path: str
    problem: str
    remedy: str


class CudaVersion(TypedDict):
    cuda: str
    detail: str


class Finding(TypedDict):
    matters_for: Literal["running", "compiling", "nothing"]
    problem: str
    remedy: str


class Cuda(TypedDict):
    gpus: int
    versions: dict[str, CudaVersion]
    findings: list[Finding]


class Trial(TypedDict):
    outcome: Literal["passed", "failed", "skipped"]
    detail: str
    remedy: str


class Report(TypedDict):
    format: int
    version: str
    available: dict[str, dict[str, bool]]  # Horovod's three lists.
    built_with: dict[str, str]
    not_built: dict[str, str]
    installation: list[Finding]
    here: dict[str, Status]
    cuda: Cuda
    trials: dict[str, Trial]


def status(
    version: str = "", detail: str = "", path: str = "", problem: str = "", remedy: str = ""
) -> Status:
    return Status(
        usable=not problem,
        version=version,
        detail=detail,
        path=path,
        problem=problem,
        remedy=remedy,
    )


def split_message(message: str) -> tuple[str, str]:
    """The cause and the remedy. A message has a semicolon between them, outside any brackets."""
    for match in re.finditer("; ", message):
        cause = message[: match.start()]
        if cause.count("(") == cause.count(")"):
            return cause, message[match.end() :]
    return message, ""


def numbers(version: str) -> tuple[int, ...]:
    """The major and minor numbers, as far as there are any."""
    match = re.match(r"\d+(\.\d+)?", version)
    return tuple(map(int, match[0].split("."))) if match else ()
