"""Sees a job with a fixed set of ranks to its end."""

import time

from horovod.runner.journals import describe_failure
from horovod.runner.spec import Ending, tell_user
from horovod.runner.supervisor import SECONDS_TO_NOTICE, Supervisor
from horovod.runner.verdict import SECONDS_FOR_CULPRIT, Fates, first_cause
from horovod.runner.world import BlameKind, World


def _accuser(fates: Fates, world: World) -> int | None:
    """A rank that has exited, if all that remain are stuck by its account or another's."""
    accusers = {}
    for rank in fates.statuses:
        if (blame := world.blame_by(rank)) and blame.kind is BlameKind.STUCK:
            accusers[blame.culprit] = rank
    remaining = fates.hosts.keys() - fates.statuses.keys()
    return accusers[min(remaining)] if remaining and remaining <= accusers.keys() else None


def _await_failure(supervisor: Supervisor, world: World) -> int | None:
    """Returns the rank from which to trace a failure, if there is one."""
    statuses = supervisor.fates.statuses

    def is_over() -> bool:
        return bool(supervisor.stop) or supervisor.have_all_exited() or any(statuses.values())

    while not is_over():
        supervisor.take_turn(is_over)
        # Scripts that catch the error and exit 0 do not bring a frozen rank back.
        accuser = None if is_over() else _accuser(supervisor.fates, world)
        if accuser is not None and not supervisor.wait(SECONDS_FOR_CULPRIT, is_over):
            return accuser
    return next((rank for rank, status in statuses.items() if status != 0), None)


def _warn_of_a_death(fates: Fates, world: World) -> None:
    """A script that catches the error, or a pipeline around it, hides it from the statuses."""
    blames = filter(None, map(world.blame_by, fates.statuses))
    if death := next((blame for blame in blames if blame.kind is BlameKind.DIED), None):
        tell_user(f"warning: every rank has exited with status 0, but {death.message}")


def await_ending(supervisor: Supervisor, world: World) -> Ending:
    """Returns when the ranks have exited, or have had their time to."""
    failed = _await_failure(supervisor, world)
    if supervisor.stop is not None:
        supervisor.let_ranks_save()
        return supervisor.stop
    if failed is None:
        _warn_of_a_death(supervisor.fates, world)
        return Ending()
    noticed_by = time.monotonic() + SECONDS_TO_NOTICE
    ending = first_cause(failed, supervisor.fates, world, supervisor.wait_for_ranks)
    supervisor.wait_for_ranks(noticed_by - time.monotonic(), supervisor.only_stopped_remain)
    ending.details = describe_failure(supervisor.read_journals())
    supervisor.terminate_ranks()
    return ending
