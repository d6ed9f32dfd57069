"""The launcher's typed messages and causes, and its clock."""

import json
import time

import pytest

from horovod.common import messages
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.script_end import Raised, describe
from horovod.runner.base.clock import AwakeClock
from horovod.runner.elastic.culprits import explain_exit
from horovod.runner.process.reaper import Event, Exited, StartFailed
from horovod.runner.rendezvous.state import RendezvousState


@pytest.mark.parametrize("kind", [Exited, StartFailed])
def test_messages_with_equal_fields_keep_their_classes(kind):
    text = json.dumps(messages.to_list(kind(3, 1, "why")))
    message = messages.from_list(json.loads(text), Event)
    assert (type(message), message) == (kind, (3, 1, "why"))


@pytest.mark.parametrize("fields", [None, [], [[]], ["SignalRanks", 9, True], ["Exited", 3]])
def test_anything_but_an_expected_message_is_refused(fields):
    with pytest.raises(ValueError):
        messages.from_list(fields, Event)


def test_an_exception_is_read_back_from_its_description():
    assert Raised.parse(describe(OSError("a: b"))) == ("OSError", "a: b")
    assert Raised.parse(describe(KeyError())) == ("KeyError", "")
    assert Raised.parse("it exited with status 1") is None


@pytest.mark.parametrize(
    ("error", "is_mismatch"),
    [(HorovodMismatchError("they differ"), True), (ValueError("no HorovodMismatchError"), False)],
)
def test_only_a_real_mismatch_ends_an_elastic_job(error, is_mismatch):
    rendezvous = RendezvousState(1)
    rendezvous.answer(0, [b"confess", describe(error).encode()])
    found = explain_exit(rendezvous, 0, 1, "exited with status 1")
    assert found == (describe(error), type(error).__name__, is_mismatch)


def test_the_clock_leaves_out_a_suspension(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", iter([100.0, 100.25, 700.0, 700.125]).__next__)
        clock = AwakeClock(longest_step=0.5)
        steps = [clock.advance() for _ in range(3)]
    assert (steps, clock.now) == ([0.25, 0.5, 0.125], 0.875)
