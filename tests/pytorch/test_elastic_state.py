"""TorchState and ElasticSampler. tests/elastic has them in jobs whose workers change."""

import copy
import random
from unittest import mock

import pytest
import torch

import horovod.torch as hvd
from horovod.common.job import Job, Place
from horovod.torch.elastic import state as handlers
from horovod.torch.elastic.sampler import ElasticSampler


class Counting(torch.nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def make_state():
    model = torch.nn.Sequential(Counting(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, losses=[], batch=0)


def train_alone(state):
    state.model(torch.randn(4, 3)).pow(3).sum().backward()
    state.optimizer.step()
    state.scheduler.step()
    state.model[0].calls += 1
    state.losses.append(random.random())
    state.batch += 1


def picture(state):
    parts = state.model, state.optimizer, state.scheduler
    return repr([*(part.state_dict() for part in parts), state.losses, state.batch])


@pytest.mark.ranks(2)
def test_restoring_undoes_everything_as_often_as_it_is_done():
    state = make_state()
    for steps_before_commit in (0, 2):
        for _ in range(steps_before_commit):
            train_alone(state)
        state.commit()
        committed = picture(state)
        for _ in range(2):
            train_alone(state)
            state.restore()
            assert picture(state) == committed


@pytest.mark.ranks(3)
def test_syncing_gives_a_fresh_rank_all_of_rank_0s():
    state = make_state()
    for _ in range(2 - hvd.rank()):
        train_alone(state)
    roots = hvd.broadcast_object(picture(state))
    state.sync()
    assert picture(state) == roots
    assert all(parameter.grad is None for parameter in state.model.parameters())


@pytest.mark.ranks(2)
def test_restoring_after_a_sync_keeps_what_was_synced():
    state = make_state()
    for _ in range(2 - hvd.rank()):
        train_alone(state)
    roots = hvd.broadcast_object(picture(state))
    state.sync()
    train_alone(state)
    state.restore()
    assert picture(state) == roots


@pytest.mark.ranks(2)
def test_a_sync_copies_the_state_once_and_after_all_of_an_override():
    class Late(hvd.elastic.TorchState):
        def save(self):
            saved.append(self.own)

        def sync(self):
            super().sync()
            self.own = hvd.broadcast_object(self.own)

    saved, state = [], Late()
    state.own = hvd.rank()
    hvd.elastic.run(lambda _: None)(state)
    assert saved == [hvd.rank(), 0]  # On entry, and after the sync.
    state.sync()
    assert saved == [hvd.rank(), 0, 0]


class Converting(torch.nn.Linear):
    """Its state_dict holds a converted copy of the weight, and did not in version 1."""

    _version = 2

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "weight"] = 2 * self.weight.detach()

    def _load_from_state_dict(self, state_dict, prefix, metadata, *_):
        assert metadata["version"] == 2
        self.weight.data.copy_(state_dict[prefix + "weight"] / 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("extra_state", [False, True])
def test_syncing_loads_a_whole_state_dict_with_its_versions(extra_state):
    beside = Counting if extra_state else torch.nn.Linear
    model = torch.nn.Sequential(Converting(1, 1, bias=False), beside(1, 1))
    model[0].weight.data.fill_(3 + hvd.rank())
    hvd.elastic.TorchState(model).sync()
    assert model[0].weight.item() == 3


@pytest.mark.ranks(2)
def test_handlers_of_ones_own_and_values_that_are_set_later():
    class SetHandler(handlers.StateHandler):
        def save(self):
            self.saved = copy.copy(self.value)

        def restore(self):
            self.value &= self.saved

    before = list(handlers.get_handler_registry())
    handlers.set_handler_registry([*before, (set, SetHandler)])
    state = hvd.elastic.TorchState(seen=(seen := {1}))
    handlers.set_handler_registry(before)
    state.model = model = torch.nn.Linear(1, 1)
    state.commit()
    weight = model.weight.item()
    seen.add(2)
    model.weight.data += 1
    state.restore()
    assert (state.seen is seen, seen, state.model is model) == (True, {1}, True)
    assert model.weight.item() == weight
    with pytest.raises(ValueError, match="'commit' is a method"):
        hvd.elastic.TorchState(commit=1)
    with pytest.raises(TypeError, match="first argument must be an elastic state"):
        hvd.elastic.run(print)(model)


@pytest.mark.ranks(1)
def test_what_a_gpu_has_computed_after_an_abort_is_not_committed():
    state = hvd.elastic.TorchState(batch=1)
    state.batch = 2
    cuda = mock.patch.multiple(torch.cuda, is_initialized=lambda: True, synchronize=lambda: None)
    aborted = mock.patch("horovod.common._core.check_job", side_effect=hvd.HorovodInternalError)
    with cuda, aborted, pytest.raises(hvd.HorovodInternalError):
        state.commit()
    state.restore()
    assert state.batch == 1


def as_rank(rank, size):
    return mock.patch.object(Job, "place", Place(rank, size, rank, size, 0, 1, 1))


@pytest.mark.parametrize("seed", range(40))
def test_over_any_resizes_an_epoch_has_each_sample_once(seed):
    generator = random.Random(seed)
    count, batch = generator.randrange(60), generator.randrange(1, 5)
    saved, used, padding = {"epoch": 2, "processed_num": 0}, [], 0
    while saved["processed_num"] < count:
        size, steps = generator.randrange(1, 8), generator.randrange(4)
        for rank in range(size):
            with as_rank(rank, size):
                sampler = ElasticSampler(range(count), shuffle=seed % 2, seed=seed)
                sampler.load_state_dict(saved)
                sampler.set_epoch(2)  # As at the top of a script's loop.
                assert len(list(sampler)) == len(sampler)
                for step in range(steps):
                    used += sampler.get_indices(step, batch)
                    sampler.record_batch(step, batch)
        saved, padding = sampler.state_dict(), sampler.padding
        assert sampler.processed_indices == set(used)
    assert (set(used), len(used)) == (set(range(count)), count + padding)


def test_a_new_epoch_starts_afresh_in_another_order_even_with_the_same_number():
    with as_rank(0, 1):
        sampler = ElasticSampler(range(50))
        first = list(sampler)
        for epoch in (0, 1):
            sampler.record_batch(0, 10)
            sampler.set_epoch(epoch)
            assert (sorted(sampler), list(sampler) == first) == (list(range(50)), epoch == 0)


@pytest.mark.ranks(2)
def test_a_value_that_starts_as_none_is_kept_by_value_whatever_it_holds_later():
    state = hvd.elastic.TorchState(best=None)
    state.best = torch.nn.Linear(1, 1)
    state.restore()
    assert state.best is None
    state.best = None if hvd.rank() else torch.nn.Linear(3, 1)
    state.sync()
    assert state.best.in_features == 3


@pytest.mark.ranks(2)
def test_a_loss_may_be_kept():
    weight = torch.nn.Parameter(torch.tensor(3.0))
    state = hvd.elastic.TorchState(losses=[], weight=weight)
    state.losses.append(weight * (hvd.rank() + 2))
    state.commit()
    state.losses.clear()
    state.restore()
    state.sync()
    assert (state.losses, type(state.weight)) == ([6.0], torch.nn.Parameter)


@pytest.mark.ranks(2)
def test_processed_indices_can_be_assigned_what_a_count_can_say():
    sampler = ElasticSampler(range(8), shuffle=False)
    sampler.processed_indices = {1, 0}
    assert sampler.processed_num == 2
    with pytest.raises(ValueError, match="first samples of the epoch's order"):
        sampler.processed_indices = {5}
