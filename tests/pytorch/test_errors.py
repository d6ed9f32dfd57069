import threading

import pytest
import torch

import horovod.torch as hvd

ONES = torch.ones(6)

# What rank 2 does, what the others do, and what all are told.
MISMATCHES = {
    "shape": (
        lambda t: hvd.allreduce_(t.view(2, 3), name="w"),
        lambda t: hvd.allreduce_(t, name="w"),
        "allreduce 'w': rank 2 sent float32[2, 3], ranks 0-1 sent float32[6]; give it the same",
    ),
    "dtype": (
        lambda t: hvd.allreduce_(t.view(torch.int32)),
        hvd.allreduce_,
        "(unnamed): rank 2 sent int32[6], ranks 0-1 sent float32[6]; cast",
    ),
    "op": (
        lambda t: hvd.allreduce_(t, op=hvd.Max),
        lambda t: hvd.allreduce_(t, op=hvd.Sum),
        "rank 2 passed op=Max, ranks 0-1 passed op=Sum",
    ),
    "scale": (
        lambda t: hvd.allreduce_(t, postscale_factor=0.1),
        hvd.allreduce_,
        "rank 2 passed postscale_factor=0.1, ranks 0-1 passed postscale_factor=1",
    ),
    "root": (
        lambda t: hvd.broadcast_(t, 2),
        lambda t: hvd.broadcast_(t, 0),
        "rank 2 passed root_rank=2, ranks 0-1 passed root_rank=0",
    ),
    "collective": (
        lambda t: hvd.broadcast_(t, 0),
        hvd.allreduce_,
        "rank 2 called broadcast, ranks 0-1 called allreduce",
    ),
    "row shape": (
        lambda t: hvd.allgather(t.view(2, 3)),
        lambda t: hvd.allgather(t.view(3, 2)),
        "rank 2 sent float32[*, 3], ranks 0-1 sent float32[*, 2]; only the first dimension",
    ),
    "group size": (
        lambda t: hvd.grouped_allreduce_([t]),
        lambda t: hvd.grouped_allreduce_([t, t.clone()]),
        "rank 2 sent 1 tensor, ranks 0-1 sent 2 tensors",
    ),
    "group member": (
        lambda t: hvd.grouped_allreduce_([t, torch.ones(1)]),
        lambda t: hvd.grouped_allreduce_([t, torch.ones(2)]),
        "as tensor 1 of the group, rank 2 sent float32[1]",
    ),
    "process set": (
        lambda t: hvd.add_process_set([1]),
        lambda t: hvd.add_process_set([0]),
        "rank 2 sent [1], ranks 0-1 sent [0]",
    ),
    "parameters": (
        lambda t: hvd.broadcast_parameters({"a": t}, 0),
        lambda t: hvd.broadcast_parameters({"a": t, "b": t}, 0),
        "rank 2 has nothing more where rank 0 has 'b' float32[6]",
    ),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", MISMATCHES)
@pytest.mark.backends("shm+gloo")
def test_a_mismatch_raises_everywhere_writes_nothing_and_leaves_the_job_usable(kind):
    odd, usual, message = MISMATCHES[kind]
    tensor = ONES * hvd.rank()
    bystander = hvd.allreduce_async(ONES, name="bystander")
    with pytest.raises(hvd.HorovodMismatchError) as caught:
        (odd if hvd.rank() == 2 else usual)(tensor)
    assert isinstance(caught.value, hvd.HorovodInternalError)
    assert message in str(caught.value), caught.value
    assert (tensor == hvd.rank()).all()
    assert (hvd.synchronize(bystander) == 1).all()
    assert (hvd.allreduce(tensor, name="w") + hvd.allreduce(tensor) == 2).all()


BAD_CALLS = [
    (lambda: hvd.allreduce([1.0]), TypeError, "tensor must be a torch.Tensor, not list"),
    (lambda: hvd.allreduce_(None), TypeError, "tensor must be a torch.Tensor, not NoneType"),
    (lambda: hvd.allgather(b"x"), TypeError, "tensor must be a torch.Tensor, not bytes"),
    (lambda: hvd.grouped_allreduce(ONES), TypeError, "tensors must be a list"),
    (lambda: hvd.allreduce(ONES, op=9), ValueError, "op is 9; it must be Average, Sum"),
    (lambda: hvd.allreduce(ONES, op="sum"), TypeError, "op must be Average, Sum"),
    (lambda: hvd.allreduce(ONES, True, op=hvd.Sum), ValueError, "only one"),
    (lambda: hvd.allreduce(ONES, name=3), TypeError, "name must be a str"),
    (lambda: hvd.allreduce(ONES, name="a\0b"), ValueError, "NUL"),
    (lambda: hvd.allreduce(ONES, prescale_factor="2"), TypeError, "prescale_factor must be"),
    (lambda: hvd.allreduce(ONES, postscale_factor=torch.nan), ValueError, "must be finite"),
    (lambda: hvd.allreduce(ONES, process_set=[0]), TypeError, "must be a ProcessSet"),
    (lambda: hvd.allreduce(ONES, compression="fp16"), TypeError, "Compression.none, .fp16"),
    (lambda: hvd.allreduce(ONES * 1j, op=hvd.Min), ValueError, "complex64 has no order"),
    (lambda: hvd.allreduce(ONES.int(), op=hvd.Adasum), ValueError, "floating-point"),
    (lambda: hvd.allreduce(ONES.bool(), prescale_factor=2), ValueError, "cannot be scaled"),
    (lambda: hvd.allreduce(ONES.to_sparse()), ValueError, "sparse_allreduce_async"),
    (lambda: hvd.allreduce(ONES.to("meta")), ValueError, "meta device"),
    (lambda: hvd.allreduce_(ONES.expand(2, 6)), ValueError, "expanded"),
    (lambda: hvd.reducescatter(ONES, op=hvd.Adasum), ValueError, "op is Adasum"),
    (lambda: hvd.reducescatter(ONES[0]), ValueError, "0-dim"),
    (lambda: hvd.broadcast(ONES, 2, name="b"), ValueError, "'b': root_rank is 2; .* ranks 0-1"),
    (lambda: hvd.broadcast(ONES, 2**70), ValueError, "root_rank is out of range"),
    (lambda: hvd.allreduce(ONES, prescale_factor=1e-50), ValueError, "must fit float32"),
    (lambda: hvd.broadcast_(ONES, 0.0), TypeError, "root_rank must be an int"),
    (lambda: hvd.alltoall(ONES[:5]), ValueError, "5 rows, which 2 ranks cannot share"),
    (lambda: hvd.alltoall(ONES, [1, 2]), ValueError, r"splits is \[1, 2\]; .* 6 rows"),
    (lambda: hvd.alltoall(ONES, [7, -1]), ValueError, "none negative"),
    (lambda: hvd.alltoall(ONES, [6]), ValueError, "2 entries"),
    (lambda: hvd.alltoall(ONES, [3.0, 3.0]), ValueError, "whole number"),
    (lambda: hvd.synchronize(17), ValueError, "handle must be"),
    (lambda: hvd.add_process_set([0, 2]), ValueError, "ranks from 0 to 1"),
    (lambda: hvd.add_process_set([]), ValueError, "one or more ranks"),
    (lambda: hvd.ProcessSet("ab"), TypeError, "list of ranks"),
    (lambda: hvd.sparse_allreduce_async(ONES, "s", hvd.Sum), ValueError, "sparse COO"),
    (lambda: hvd.broadcast_parameters(torch.nn.ReLU(), 0), ValueError, "state_dict"),
    (lambda: hvd.broadcast_parameters({"step": 3}, 0), ValueError, "int at 'step'"),
]


@pytest.mark.ranks(2)
def test_a_bad_argument_is_named_and_disturbs_nothing():
    for call, kind, message in BAD_CALLS if hvd.rank() == 0 else ():
        with pytest.raises(kind, match=message):
            call()
    assert (hvd.allreduce(ONES) == 1).all()


@pytest.mark.ranks(2)
def test_an_error_also_has_the_type_that_it_has_in_horovod():
    def raises(call, *kinds):
        with pytest.raises(kinds) as caught:
            call()
        assert all(isinstance(caught.value, kind) for kind in kinds), caught.value

    both = ValueError, hvd.HorovodInternalError
    raises(lambda: hvd.reducescatter(ONES, op=hvd.Adasum), *both)
    raises(lambda: hvd.grouped_reducescatter_async([ONES], op=hvd.Adasum), *both)
    raises(lambda: hvd.allreduce(ONES, op=9), *both)
    raises(lambda: hvd.ProcessSet(["0"]), TypeError, ValueError)
    size = hvd.size()
    hvd.shutdown()
    raises(lambda: hvd.allgather(ONES), *both)
    raises(hvd.barrier, *both)
    raises(lambda: hvd.init(comm=2), TypeError, ValueError)
    hvd.init(comm=range(size))


@pytest.mark.ranks(2)
def test_an_object_that_cannot_be_pickled_raises_on_every_rank():
    thing = threading.Lock() if hvd.rank() == 0 else 1
    for send in (hvd.broadcast_object, hvd.allgather_object):
        with pytest.raises(
            TypeError if hvd.rank() == 0 else hvd.HorovodInternalError, match="pickle"
        ):
            send(thing)
