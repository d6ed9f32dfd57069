"""A user's script, which mypy reads and nothing runs.

Each line of wrong use names the error that it must get: strict mode reports an unused `ignore`.
"""

from pathlib import Path

import torch
from torch import Tensor
from typing_extensions import assert_type

import horovod
import horovod.torch as hvd
from horovod.torch.mpi_ops import allreduce_async_, rank

x, model = torch.ones(2), torch.nn.Linear(2, 1)
hvd.init(process_sets=[hvd.ProcessSet([0, 1])])
even = hvd.add_process_set(range(0, hvd.size(), 2))
assert_type(even, hvd.ProcessSet)
assert_type(rank(), int)
assert_type(hvd.allreduce(x, op=hvd.Sum, compression=hvd.Compression.fp16), Tensor)
assert_type(hvd.grouped_allreduce([x, x], process_set=even), list[Tensor])
assert_type(hvd.poll(allreduce_async_(x, name="x")), bool)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.start_timeline(Path("timeline.json"))
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters())
with optimizer.skip_synchronize():
    optimizer.step()

hvd.allreduce([1.0])  # type: ignore[arg-type]
hvd.allreduce(x, op="sum")  # type: ignore[arg-type]
hvd.allgather(x, process_set=[0, 1])  # type: ignore[arg-type]
hvd.broadcast(x)  # type: ignore[call-arg]
hvd.synchronize(x)  # type: ignore[arg-type]
hvd.DistributedOptimizer(model)  # type: ignore[arg-type]
hvd.all_reduce(x)  # type: ignore[attr-defined]


@hvd.elastic.run
def train(state: hvd.elastic.TorchState, epochs: int) -> float:
    state.epoch += epochs
    state.commit()
    return 0.0


sampler = hvd.elastic.ElasticSampler(torch.utils.data.TensorDataset(x))
state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0)
assert_type(train(state, epochs=3), float)
train(state, epochs="3")  # type: ignore[arg-type]

assert_type(horovod.__version__, str)
assert_type(horovod.run(rank, num_proc=2, hostfile=Path("hosts")), list[int])
horovod.run(rank, hosts=["a:2"])  # type: ignore[arg-type]
horovod.launch(rank)  # type: ignore[attr-defined]
