"""What the user sees: the progress bar, and then the table, the JSON, the plot and the verdict."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

import horovod
from horovod.runner.base.console import list_ranks
from horovod.runner.benchmark.dtypes import DTYPES
from horovod.runner.benchmark.options import Outputs, complain
from horovod.runner.benchmark.plot import plot
from horovod.runner.benchmark.records import Cluster, Plan, Row
from horovod.runner.benchmark.units import show_size

_COLUMNS = ("size", "elements", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "wrong")
_MOST_NAMED = 8


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _where(cluster: Cluster) -> str:
    return f"{_counted(len(cluster.hosts), 'rank')} on {_counted(cluster.host_count, 'host')}"


def _require_writable(path: str) -> None:
    """Checked first, so that a long run does not end by failing to save its results."""
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path):
        raise ValueError(f"cannot write '{path}': it is a folder")
    if not os.path.isdir(folder):
        raise ValueError(f"cannot write '{path}': there is no folder '{folder}'")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise ValueError(f"cannot write '{path}': permission denied; choose another file")


class Report:
    """One thread at a time may use it."""

    def __init__(self, plan: Plan, outputs: Outputs) -> None:
        for path in (outputs.plot, None if outputs.json == "-" else outputs.json):
            if path is not None:
                _require_writable(path)
        self._plan, self._outputs = plan, outputs
        self._cluster: Cluster | None = None
        self._rows: list[Row] = []
        # The bar is drawn only between sizes, since a thread that drew it would disturb the timing.
        self._bar = Progress(
            "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(),
            console=Console(file=sys.stderr), auto_refresh=False, transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )  # fmt: skip
        self._task = self._bar.add_task("starting the ranks", total=len(plan.sizes))

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        with self._bar if sys.stderr.isatty() else contextlib.nullcontext():
            yield

    def add(self, found: Cluster | Row) -> None:
        if isinstance(found, Cluster):
            self._cluster = found
        else:
            self._rows.append(found)
        left = self._plan.sizes[len(self._rows) :]
        doing = f"allreduce of {show_size(left[0]):>7}" if left else "done"
        self._bar.update(self._task, completed=len(self._rows), description=doing, refresh=True)

    def finish(self) -> bool:
        """Shows the results so far, even if the job failed. Returns whether all were right."""
        if self._cluster is None or not self._rows:
            return False
        to_stdout = self._outputs.json == "-"
        console = Console(stderr=to_stdout, markup=False, highlight=False, emoji=False)
        console.width = max(console.width, 100)  # A narrow terminal must not cut digits off.
        console.print(self._heading(self._cluster), soft_wrap=True)
        console.print(self._table())
        self._name_the_wrong(self._cluster)
        if self._is_correct():
            console.print("Every result was right, on every rank.")
        if to_stdout:
            print(self._json(self._cluster), end="")
        elif self._outputs.json is not None:
            Path(self._outputs.json).write_text(self._json(self._cluster))
            console.print(f"The figures are in {self._outputs.json}", soft_wrap=True)
        if self._outputs.plot is not None:
            Path(self._outputs.plot).write_text(self._plot(self._cluster), "utf-8")
            console.print(f"The plot is in {self._outputs.plot}", soft_wrap=True)
        return self._is_correct()

    def _is_correct(self) -> bool:
        is_whole = len(self._rows) == len(self._plan.sizes)
        return is_whole and not any(any(row.wrong) for row in self._rows)

    def _heading(self, cluster: Cluster) -> str:
        plan, names = self._plan, list(dict.fromkeys(cluster.hosts))
        hosts = [f"{name}:{cluster.hosts.count(name)}" for name in names[:_MOST_NAMED]]
        return (
            f"horovod-ng {horovod.__version__}: allreduce ({plan.op}) of {plan.dtype} on "
            f"{plan.device}, {_counted(plan.iterations, 'iteration')} after {plan.warmup} to warm "
            f"up\n{_where(cluster)} ({', '.join(hosts)}{', ...' * (len(names) > _MOST_NAMED)}); "
            f"back end: {cluster.backend}"
        )

    def _table(self) -> Table:
        table = Table(*(Column(name, justify="right") for name in _COLUMNS), box=box.SIMPLE_HEAD)
        for row in self._rows:
            table.add_row(
                show_size(row.size), str(row.size // DTYPES[self._plan.dtype].size),
                f"{row.time * 1e6:.1f}", f"{row.algorithm_bandwidth:.4f}",
                f"{row.bus_bandwidth:.4f}", str(sum(row.wrong)),
                style="bold red" if any(row.wrong) else None,
            )  # fmt: skip
        return table

    def _name_the_wrong(self, cluster: Cluster) -> None:
        for row in self._rows:
            if ranks := [rank for rank, wrong in enumerate(row.wrong) if wrong]:
                hosts = ", ".join(dict.fromkeys(cluster.hosts[rank] for rank in ranks))
                complain(
                    f"allreduce of {show_size(row.size)}: {list_ranks(ranks)} (on {hosts}) got "
                    f"{_counted(sum(row.wrong), 'wrong element')}"
                )

    def _json(self, cluster: Cluster) -> str:
        rows = [
            {
                "bytes": row.size,
                "seconds": row.time,
                "algorithm_gb_per_s": row.algorithm_bandwidth,
                "bus_gb_per_s": row.bus_bandwidth,
                "wrong": sum(row.wrong),
                "seconds_by_rank": row.seconds,
                "wrong_by_rank": row.wrong,
            }
            for row in self._rows
        ]
        whole = {"version": horovod.__version__, "ranks": len(cluster.hosts)}
        whole |= dataclasses.asdict(cluster) | dataclasses.asdict(self._plan)
        return json.dumps(whole | {"correct": self._is_correct(), "rows": rows}, indent=2) + "\n"

    def _plot(self, cluster: Cluster) -> str:
        series = {"algorithm bandwidth": [(r.size, r.algorithm_bandwidth) for r in self._rows]}
        if len(cluster.hosts) > 1:  # A lone rank sends nothing.
            series = {"bus bandwidth": [(r.size, r.bus_bandwidth) for r in self._rows]} | series
        title = f"Allreduce of {self._plan.dtype}, {_where(cluster)}, {cluster.backend}"
        return plot(series, title, "GB/s")
