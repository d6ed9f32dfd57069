"""Workers in Spark tasks that come and go, under horovodrun's own elastic driver.

Each task is a Spark job of its own. In one stage, the failures of a task would add up to
`spark.task.maxFailures`, and Spark would then end all the others.
"""

from collections import Counter
from typing import Any

from horovod.runner.base.console import tell_user
from horovod.runner.base.job_result import JobResult
from horovod.runner.elastic.workers import Worker
from horovod.runner.job.elastic_pool import ProcessPool
from horovod.runner.job.lifecycle import Job
from horovod.runner.job.machines import Machine
from horovod.runner.placement.hosts import Host
from horovod.runner.process import descriptors
from horovod.runner.remote.handles import RemoteReaper
from horovod.spark.slots import Place, Slot, Slots

# The delay after a task fails to connect, so that retries do not flood Spark's log.
_SECONDS_TO_RESUBMIT = 5.0


class TaskPool(ProcessPool):
    """Keeps `max_num_proc` tasks running or queued. To the driver, each container is a host."""

    def __init__(self, context: Any, job: Job) -> None:
        super().__init__(job)
        self._slots = Slots(context, job)
        self._slots.on_arrival = self._list_hosts
        self._names: dict[Place, str] = {}
        self._idle: list[Slot] = []  # As the driver was last told.
        self._busy: dict[int, tuple[Slot, RemoteReaper]] = {}  # By worker.
        self._failures_left = 0  # Until it gives up, if no task has ever started.

    def _submit(self) -> None:
        if not (self.driver.result or self._supervisor.stop):
            descriptors.allow_for(len(self._busy) + 1)
            self._slots.submit(1, is_barrier=False, on_end=self._on_task_end)

    def _on_task_end(self, numbers: range, error: Exception | None) -> None:
        self._list_hosts()
        if self._slots.arrived.issuperset(numbers):
            self._submit()
            return
        # One broken executor may fail before the others have started their tasks.
        self._failures_left -= 1
        if not self._slots.arrived and self._failures_left <= 0:
            self._slots.fail(error)
            return
        tell_user(f"warning: Spark could not start a task, and is to try again: {_gist(error)}")
        self._supervisor.post_later(_SECONDS_TO_RESUBMIT, self._submit)

    def _name_of(self, place: Place) -> str:
        """The host's name; with a number, for each container there after the first."""
        if place not in self._names:
            others = sum(known.host == place.host for known in self._names)
            self._names[place] = place.host + f"#{others + 1}" * bool(others)
        return self._names[place]

    def _list_hosts(self) -> None:
        """Tells the driver of the slots. It then spawns a worker only where one is idle."""
        self._idle = self._slots.idle()
        counts = Counter(self._name_of(slot.place) for slot in self._all_slots())
        self.driver.set_hosts([Host(name, count) for name, count in counts.items()])

    def _all_slots(self) -> list[Slot]:
        return [*(slot for slot, _ in self._busy.values()), *self._idle]

    def start(self, worker: Worker, environment: dict[str, str]) -> None:
        slot = next(one for one in self._idle if self._name_of(one.place) == worker.host.name)
        on_host = sum(one.place.host == slot.place.host for one in self._all_slots())
        machine = self._machines[worker.number] = Machine(worker.host_name, [], is_local=False)
        reaper = self._slots.start_rank(slot, machine, worker.number, environment, on_host)
        self._idle.remove(slot)
        self._busy[worker.number] = slot, reaper

    def _end(self, number: int) -> None:
        super()._end(number)
        if number in self._busy:
            self._busy.pop(number)[1].release()  # Its task ends, and another is submitted.
            self._list_hosts()

    def run(self) -> JobResult:
        elasticity = self._job.spec.elastic
        assert elasticity is not None and elasticity.most is not None
        descriptors.allow_for(elasticity.most)
        self._failures_left = elasticity.most
        try:
            for _ in range(elasticity.most):
                self._submit()
            self._slots.await_idle(elasticity.first)
            self._list_hosts()
            return super().run()
        finally:
            self.driver.close()
            self._slots.cancel_queued()


def _gist(error: Exception | None) -> str:
    """The last line that is not part of a stack trace, of Java's or Python's."""
    lines = [line for line in str(error).splitlines() if line[:1].strip()]
    return lines[-1] if lines else repr(error)
