"""Compressors with state and several rounds, whose buckets may be dropped and sent again."""

import pytest
import torch
from joint import Net, Run, assert_like_one_process, mse

import horovod.torch as hvd

pytestmark = pytest.mark.ranks(2, 3, HOROVOD_BUCKET_BYTES=4096)


class TwoHalves(hvd.StatefulCompressor):
    """Loses nothing: it sends the rounded gradient, and then the rest. It counts its commits."""

    def __init__(self):
        self.aborts = 0

    def reduce(self, gradient, state):
        state.setdefault("uses", torch.zeros(())).add_(1)
        coarse = gradient.half().double()
        try:
            first = yield coarse
        except GeneratorExit:
            self.aborts += 1
            raise
        return first + (yield gradient.sub_(coarse).flatten()).view_as(first)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
@pytest.mark.backends("nccl")
def test_state_is_committed_once_for_each_result(op):
    def fail(_):
        raise MemoryError

    def script(run):
        model, compressor = run.model(), TwoHalves()
        optimizer = run.sgd(model, compression=compressor)
        for step in range(6):
            if step == 3 and run.distributed and hvd.rank() == 1:
                optimizer.zero_grad()
                with model.first.weight.register_hook(fail), pytest.raises(MemoryError):
                    mse(model, 1, 99).backward()
            optimizer.zero_grad()
            run.backward(lambda rank: mse(model, rank, step, branch=step != 4 and rank != step))
            optimizer.step()
        if run.distributed:
            uses = {
                name: state["uses"].item() for name, state in optimizer.compression_state.items()
            }
            used = [name for name, _ in model.named_parameters() if "unused" not in name]
            assert uses == {name: 5 if "branch" in name else 6 for name in used}, uses
            assert compressor.aborts > 0
        return model

    assert_like_one_process(script, op)


def test_a_compressor_that_sends_nothing_is_named():
    class Silent(hvd.StatefulCompressor):
        def reduce(self, gradient, state):
            yield None

    model, run = Net(), Run(True, hvd.Average)
    with pytest.raises(TypeError, match="gave a NoneType for 'last"):
        run.train(model, run.sgd(model, compression=Silent()), 1)
