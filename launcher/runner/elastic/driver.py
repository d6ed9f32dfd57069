"""Decides an elastic job's memberships: who is in each, in what order, and when the job is over."""

import functools
import json
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from horovod.common import membership
from horovod.runner.base.console import tell_user
from horovod.runner.base.job_result import JobResult
from horovod.runner.elastic.culprits import explain_exit, find_culprits
from horovod.runner.elastic.discovery import watch_hosts
from horovod.runner.elastic.progress import Loss, Progress
from horovod.runner.elastic.settings import Elasticity
from horovod.runner.elastic.workers import JoinRequest, Pool, Worker, WorkerSet
from horovod.runner.placement.environment import rank_environments
from horovod.runner.placement.hosts import Host
from horovod.runner.rendezvous.store import Store
from horovod.runner.transport import sockets

SECONDS_PER_TURN = 0.05
# A new worker's imports take a core for seconds, so the survivors get going first.
_SECONDS_BEFORE_SPAWNING = 1.0
# Newcomers that were started together should cost one reset.
_SECONDS_FOR_OTHER_NEWCOMERS = 3.0
# A worker that was blamed for standing still may have been about to come by itself.
_SECONDS_FOR_THE_BLAMED = 0.2
_LONGEST_MESSAGE = 1 << 20


def _environments(workers: list[Worker], number: int) -> list[dict[str, str]]:
    places = rank_environments([worker.host_name for worker in workers])
    return [place | {membership.NUMBER_VARIABLE: str(number)} for place in places]


def _in_rank_order(workers: list[Worker], first: Worker) -> list[Worker]:
    """Host by host, the oldest first, so that local ranks follow the slots."""
    hosts = {host: i for i, host in enumerate(dict.fromkeys(one.host for one in (first, *workers)))}
    return sorted(workers, key=lambda one: (one is not first, hosts[one.host], one.slot))


class Driver:
    """One thread makes the calls that it posts, and calls `advance` after each and now and then."""

    def __init__(
        self,
        elasticity: Elasticity,
        timeout: float,
        start_timeout: float,
        store: Store,
        pool: Pool,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self.result: JobResult | None = None
        self._elasticity, self._timeout, self._store = elasticity, timeout, store
        self._start_timeout, self._pool, self._post = start_timeout, pool, post
        self._workers = WorkerSet(elasticity)
        self._number = 0  # Of the present membership.
        self._formed_at = self._now = 0.0
        self._looked_at = time.monotonic()
        self._waiting_since: float | None = 0.0  # For workers to come, or to be enough.
        self._has_started = False  # Any worker.
        self._has_trained = False  # A member has entered elastic.run.
        self._is_done = False  # The members have all finished its function.
        self._has_noticed = False
        self._has_said_waiting = False
        self._lost: list[Loss] = []  # In this membership.
        self._error = ""  # The first that a member has caught.
        self._progress = Progress()
        self._is_judged = False  # This membership's end has been counted in that.
        self._stop = threading.Event()
        self._server = sockets.Server("elastic", self._serve)
        self.address = self._server.address

    def start(self) -> None:
        def on_hosts(hosts: list[Host]) -> None:
            self._post(functools.partial(self._workers.set_hosts, hosts))

        def on_trouble(text: str, is_fatal: bool) -> None:
            if is_fatal:
                self._post(lambda: self._end(JobResult(1, f"cannot discover the hosts: {text}")))
            else:
                tell_user(f"warning: cannot discover the hosts, so the last list stays: {text}")

        discovery = self._elasticity.discovery
        sockets.start_thread(lambda: watch_hosts(discovery, self._stop, on_hosts, on_trouble))

    def close(self) -> None:
        self._stop.set()
        self._elasticity.discovery.close()
        self._server.close()
        for worker in self._workers:
            if worker.link is not None:
                sockets.hang_up(worker.link)

    def slots_of(self, host: Host) -> int:
        return min(self._workers.slots.get(host, 1), self._elasticity.most or sys.maxsize)

    def is_held_back_by_late_hosts(self) -> bool:
        """Whether giving up workers that have not started would help. Any thread may ask.

        Enough others may be waiting for the first membership, or --max-np may keep a slot empty.
        """
        workers = list(self._workers)
        present = sum(one.request is not None or one.rank is not None for one in workers)
        if self._number == 0 and present >= self._elasticity.least:
            return True
        has_spare_slot = sum(self._workers.slots.values()) > len(workers)
        return present > 0 and has_spare_slot and len(workers) == self._elasticity.most

    def _end(self, result: JobResult) -> None:
        self.result = self.result or result

    # ---- What the workers say and do ----

    def _serve(self, connection: socket.socket) -> None:
        sockets.admit(connection, self._store.key)
        with connection.makefile("rb") as lines:
            number = json.loads(lines.readline(_LONGEST_MESSAGE))["worker"]
            while line := lines.readline(_LONGEST_MESSAGE):
                self._post(
                    functools.partial(self._on_message, number, connection, json.loads(line))
                )

    def _on_message(self, number: int, link: socket.socket, message: dict[str, Any]) -> None:
        worker = self._workers.workers.get(number)
        if worker is not None:
            worker.link = worker.link or link
        if worker is None or worker.link is not link:
            refusal = (
                f"another process is worker {number}, or it has been given up; if this is its "
                "child, call init() under `if __name__ == '__main__':`"
            )
            Worker(number, Host("", 0), 0, link=link).tell(refusal=refusal)
        elif "join" in message:
            self._on_request(worker, JoinRequest(**message["join"]))
        elif "error" in message:
            self._error = self._error or message["error"]
        else:
            if "is_done" in message and not self._is_done:
                self._lost = []  # Those did not keep the others from finishing.
            self._has_trained = True
            self._is_done = "is_done" in message

    def _on_request(self, worker: Worker, request: JoinRequest) -> None:
        worker.request, worker.asked_at = request, self._now
        if worker.rank is not None:
            self._store.rendezvous.rank_exited(worker.rank, "has left for the next membership")
        elif request.is_starting and self._has_trained:
            worker.answer(environment=self._expected_environment(worker))

    def _expected_environment(self, worker: Worker) -> dict[str, str]:
        """Its local rank is its slot, so that it pins a GPU which no other worker has."""
        everyone = [*self._workers.members(), *(one for one in self._workers if one.rank is None)]
        place = _environments(everyone, 0)[everyone.index(worker)]
        return place | {"HOROVOD_LOCAL_RANK": str(worker.slot)}

    def on_exit(self, number: int, status: int, how: str) -> None:
        """`how` follows "it". `status` is what the launcher would exit with."""
        if (worker := self._workers.workers.get(number)) is None:
            return
        reason, bug, is_mismatch = explain_exit(self._store.rendezvous, worker.rank, status, how)
        if is_mismatch:
            self._end(
                JobResult(status, f"the ranks disagree, as they would again: {reason}", number)
            )
        self._lose(worker, JobResult(status, f"{worker}: {reason}", number), bug)

    def _lose(
        self, worker: Worker, result: JobResult, bug: str = "", is_grave: bool = False
    ) -> None:
        self._drop(worker)
        is_member = worker.rank is not None or self._number == 0
        if is_member:
            self._lost.append(Loss(result, bug, worker.rank))
        if worker.rank is not None:
            self._store.rendezvous.rank_exited(worker.rank, "is no longer in the job")
        if self.result or (result.status == 0 and is_member):
            return
        tell_user(f"lost {result.message}")
        cooldown = self._workers.cooldown_of(worker.host)
        if not self._is_done and (seconds := cooldown.note_failure(self._now, is_grave)):
            tell_user(
                f"{worker.host_name} keeps failing, and gets no new worker for {seconds:g} s, "
                "unless the job has too few"
            )

    def _drop(self, worker: Worker) -> None:
        del self._workers.workers[worker.number]
        self._pool.end(worker)

    def _evict(self, worker: Worker, why: str, is_grave: bool = False) -> None:
        if worker.number in self._workers.workers:
            self._lose(worker, JobResult(1, f"{worker}: {why}"), is_grave=is_grave)

    # ---- Deciding ----

    def advance(self) -> None:
        # Its own clock, which leaves out the time for which the launcher was suspended.
        looked_at, self._looked_at = self._looked_at, time.monotonic()
        self._now += min(self._looked_at - looked_at, 10 * SECONDS_PER_TURN)
        if self.result:
            return
        workers = self._workers
        workers.mark_leavers()
        for worker in workers:
            if worker.is_leaving and worker.rank is None:
                self._drop(worker)
        members = workers.members() if self._number else list(workers)
        if not self._has_started:
            self._start_first()
        elif not members:
            self._conclude()
        elif self._number == 0 or any(one.request for one in members):
            self._regroup(members)
        elif self._has_trained and not self._is_done and not self._lost:
            self._prepare_change(members)

    def _has_waited_out(self) -> bool:
        if self._waiting_since is None:
            self._waiting_since = self._now
        return self._now - self._waiting_since >= self._timeout

    def _spawn(self, is_needed: bool) -> None:
        for worker in list(self._workers.spawn(self._now, is_needed)):
            environment = self._expected_environment(worker)
            self._pool.start(worker, environment | {membership.WORKER_VARIABLE: str(worker.number)})

    def _start_first(self) -> None:
        slots, needed = sum(self._workers.slots.values()), self._elasticity.first
        if slots >= needed:
            self._has_started, self._waiting_since = True, None
            self._spawn(is_needed=True)
        elif self._has_waited_out():
            self._time_out(f"the hosts have {slots} slots, and -np is {needed}")

    def _time_out(self, shortfall: str) -> None:
        waited = f"timed out after {self._timeout:g} s, which is --elastic-timeout"
        self._end(JobResult(1, f"{waited}: {shortfall}"))

    def _conclude(self) -> None:
        """No member is left."""
        results = [loss.result for loss in self._lost]
        failures = [result for result in results if result.status != 0]
        if not results and self._number == 0:  # Their hosts were withdrawn before they met.
            self._has_started = False
        elif self._is_done or (results and results[-1].status == 0):  # The script has ended.
            self._end(failures[0] if failures else JobResult())
        else:
            cause = failures[0] if failures else JobResult(1, "they were all dismissed")
            state = "that held the state " * self._has_trained
            message = f"every worker {state}is lost; the first was {cause.message}"
            self._end(JobResult(cause.status, message, cause.rank))

    def _prepare_change(self, members: list[Worker]) -> None:
        """While the members train."""
        if self._now - self._formed_at >= _SECONDS_BEFORE_SPAWNING:
            self._spawn(is_needed=False)
        newcomers = [one for one in self._workers if one.rank is None]
        ready = [one.asked_at for one in newcomers if one.request]
        has_waited = self._now - min(ready, default=self._now) >= _SECONDS_FOR_OTHER_NEWCOMERS
        is_due = (
            has_waited or 0 < len(ready) == len(newcomers) or any(m.is_leaving for m in members)
        )
        if is_due and not self._has_noticed:
            self._has_noticed = True
            for member in members:
                member.tell(notice=self._number)

    def _regroup(self, members: list[Worker]) -> None:
        """A member has asked for the next membership."""
        has_waited_out = self._has_waited_out()
        if self._evict_the_blamed(members):
            return
        if absent := [one for one in members if one.request is None]:
            self._evict_the_late(absent, has_waited_out)
            self._release_the_finished(members)
            return
        if self._release_the_finished(members):
            return
        ready = {one: one.request for one in (*members, *self._workers) if one.request}
        source = max(ready, key=lambda one: (ready[one].version or [-1], not one.is_leaving))
        if ready[source].version is None and self._has_trained:
            cause = self._lost[0].result.message if self._lost else self._error
            self._end(
                JobResult(1, f"every worker that held the state is lost; the first was {cause}")
            )
            return
        # The function's last lines, which may save the result, are rank 0's as a rule.
        is_unfinished = any(loss.rank == 0 or loss.bug for loss in self._lost)
        have_finished = not is_unfinished and all(ready[one].has_finished for one in members)
        chosen = members if have_finished else [one for one in ready if not one.is_leaving]
        self._judge(ready[source], any(request.has_failed for request in ready.values()))
        for worker in members:
            if worker not in chosen and worker is not source:
                tell_user(f"{worker} leaves, since its slot is no longer listed")
                del self._workers.workers[worker.number]
                worker.answer(is_dismissed=True)
        if len(chosen) < self._elasticity.least and not have_finished:
            self._wait_for_more(len(chosen), has_waited_out)
        elif not self.result:
            # One that alone holds the newest state stays until the others have it.
            workers = _in_rank_order(list(dict.fromkeys([*chosen, source])), source)
            self._form(workers, ready[source], have_finished)

    def _evict_the_late(self, absent: list[Worker], has_waited_out: bool) -> None:
        for worker in absent:
            if worker.rank is not None and has_waited_out:
                self._waiting_since = None
                self._evict(worker, f"it did not come within {self._timeout:g} s of the others")
            elif worker.rank is None and self._now - worker.spawned_at >= self._start_timeout:
                what = "it did not call init()"
                if worker.why_not_started:
                    what = f"it cannot start: {worker.why_not_started}; its host did not come up"
                self._evict(worker, f"{what} within {self._start_timeout:g} s")

    def _release_the_finished(self, members: list[Worker]) -> bool:
        """Some have gone on to the rest of their script, so there will be no next membership."""
        finished = [one for one in members if one.request and one.request.has_finished]
        for worker in finished if self._is_done else ():
            worker.answer(environment={membership.NUMBER_VARIABLE: "0"}, have_finished=True)
        return bool(finished) and self._is_done

    def _evict_the_blamed(self, members: list[Worker]) -> bool:
        assert self._waiting_since is not None
        is_overdue = self._now - self._waiting_since >= _SECONDS_FOR_THE_BLAMED
        if culprits := find_culprits(self._store.rendezvous, members, is_overdue):
            for worker in culprits.workers:
                self._evict(worker, culprits.reason, culprits.is_grave)
        return culprits is not None

    def _judge(self, source: JoinRequest, has_failed: bool) -> None:
        """Ends a job that gets nowhere."""
        if self._is_judged or self._number == 0:
            return
        self._is_judged = True
        losses = self._lost or [Loss(JobResult(1, self._error), "an error")] * has_failed
        limit = self._elasticity.reset_limit
        if result := self._progress.judge((source.version or [0])[0], losses):
            self._end(result)
        elif limit is not None and self._number > limit:
            self._end(
                JobResult(1, f"the job needs reset {self._number}, and --reset-limit is {limit}")
            )

    def _wait_for_more(self, count: int, has_waited_out: bool) -> None:
        shortfall = f"the job has {count} of the {self._elasticity.least} workers of --min-np"
        if has_waited_out:
            self._time_out(shortfall)
        elif not self._has_said_waiting and not self.result:
            self._has_said_waiting = True
            tell_user(f"{shortfall}, and waits for more")
        if not self.result:
            self._spawn(is_needed=True)

    def _form(self, workers: list[Worker], source: JoinRequest, have_finished: bool) -> None:
        self._number = self._store.renew(len(workers))
        if self._number > 1:
            tell_user(f"membership {self._number} has the size {len(workers)}")
        places = _environments(workers, self._number)
        for rank, (worker, place) in enumerate(zip(workers, places, strict=True)):
            self._store.rendezvous.hosts[rank] = worker.host_name
            worker.rank = rank
            if self._number == 1:  # None has yet pinned a GPU.
                worker.slot = int(place["HOROVOD_LOCAL_RANK"])
        for worker, place in zip(workers, places, strict=True):
            worker.answer(
                environment=place,
                sets=source.sets,
                commits=(source.version or [0])[0],
                is_founding=source.version is None,
                have_finished=have_finished,
                is_handover=workers[0].is_leaving,
            )
        self._formed_at, self._waiting_since, self._lost, self._error = self._now, None, [], ""
        self._has_noticed = self._has_said_waiting = self._is_judged = self._is_done = False
