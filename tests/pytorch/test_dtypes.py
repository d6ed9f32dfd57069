"""Every dtype that this version of PyTorch has, and tensors that are not plain memory."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd

EVERY_DTYPE = sorted({one for one in vars(torch).values() if isinstance(one, torch.dtype)}, key=str)
QUANTIZED = [dtype for dtype in EVERY_DTYPE if str(dtype).startswith("torch.q")]
MOVABLE = [dtype for dtype in EVERY_DTYPE if dtype not in QUANTIZED]
_ARITHMETIC = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32
    float64 complex64 complex128"""

# PyTorch can neither copy nor compare some types, so the tests do that with their bits.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
VIEWS = {
    "contiguous": lambda whole: whole,
    "transposed": lambda whole: whole.t(),
    "with gaps": lambda whole: whole[:, ::2],
    "empty": lambda whole: whole[:, :0],
    "scalar": lambda whole: whole[1, 2],
}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


OPAQUE = [dtype for dtype in MOVABLE if name_of(dtype) not in _ARITHMETIC.split()]


def bits_of(rank, dtype, view="contiguous"):
    """Random, so that they include what would be NaNs."""
    size = torch.zeros(16, dtype=torch.uint8).view(dtype).element_size()
    generator = torch.Generator().manual_seed(rank)
    high = {torch.bool: 2, torch.complex128: 64}.get(dtype, 256)
    data = torch.randint(high, (6, 6 * size), generator=generator, device="cpu")
    return VIEWS[view](data.to(torch.empty(0).device, torch.uint8).view(INTEGERS[size]))


def tensor_of(rank, dtype, view="contiguous"):
    return bits_of(rank, dtype, view).view(dtype)


def assert_bits(tensor, dtype, expected):
    assert tensor.dtype is dtype
    assert torch.equal(tensor.view(expected.dtype), expected), dtype


@contextlib.contextmanager
def c10d():
    dist.init_process_group("horovod")
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_the_enumeration_finds_the_rarer_types():
    assert {torch.float8_e4m3fn, torch.float8_e5m2, torch.complex32, torch.bits16} <= set(OPAQUE)


@pytest.mark.ranks(2)
@pytest.mark.backends("shm+gloo", "nccl", "nccl-copies", "staged")
def test_every_type_is_moved_bit_for_bit():
    rank, wait = hvd.rank(), hvd.synchronize
    for view in VIEWS:
        for dtype in MOVABLE:
            both = [bits_of(one, dtype, view) for one in range(2)]
            mine = tensor_of(rank, dtype, view)
            for result in (
                hvd.broadcast(mine, 1),
                wait(hvd.broadcast_async(mine, 1)),
                hvd.broadcast_(tensor_of(rank, dtype, view), 1),
                wait(hvd.broadcast_async_(tensor_of(rank, dtype, view), 1)),
            ):
                assert_bits(result, dtype, both[1])
            rows = [torch.atleast_1d(one) for one in both]
            for result in (hvd.allgather(mine), wait(hvd.allgather_async(mine))):
                assert_bits(result, dtype, torch.cat(rows))
            if view != "scalar":
                shares = torch.cat([one.chunk(2)[rank] for one in both])
                assert_bits(hvd.alltoall(mine), dtype, shares)
                assert_bits(wait(hvd.alltoall_async(mine, [3, 3]))[0], dtype, shares)
        group = [tensor_of(rank, dtype, view) for dtype in MOVABLE]
        for results in (hvd.grouped_allgather(group), wait(hvd.grouped_allgather_async(group))):
            for dtype, result in zip(MOVABLE, results, strict=True):
                rows = [torch.atleast_1d(bits_of(one, dtype, view)) for one in range(2)]
                assert_bits(result, dtype, torch.cat(rows))


@pytest.mark.ranks(2)
def test_a_conjugated_complex32_tensor_is_sent_as_its_values():
    values = torch.tensor([1 + 2j, 3 - 4j]) * (hvd.rank() + 1)
    lazy = values.to(torch.complex32).conj()
    assert hvd.allgather(lazy).to(torch.complex64).tolist() == [1 - 2j, 3 + 4j, 2 - 4j, 6 + 8j]
    assert hvd.broadcast_(lazy, 1).to(torch.complex64).tolist() == [2 - 4j, 6 + 8j]


@pytest.mark.ranks(2)
@pytest.mark.backends("nccl")
def test_a_reduction_takes_a_type_or_names_it_and_the_job_goes_on():
    reductions = (
        hvd.allreduce,
        hvd.allreduce_,
        hvd.allreduce_async,
        hvd.reducescatter,
        lambda tensor: hvd.allreduce(tensor, op=hvd.Adasum),
        lambda tensor: hvd.allreduce(tensor, compression=hvd.Compression.fp16),
        lambda tensor: hvd.grouped_allreduce([torch.ones(1), tensor]),
        lambda tensor: hvd.grouped_reducescatter([tensor]),
        # The group's own methods, since torch.distributed views a complex tensor as real first.
        lambda tensor: dist.group.WORLD.allreduce([tensor]),
        lambda tensor: dist.group.WORLD.reduce(tensor, 0),
        lambda tensor: dist.group.WORLD.reduce_scatter(tensor, [tensor, tensor]),
    )
    with c10d():
        for dtype in MOVABLE:
            zeros = torch.zeros_like(bits_of(0, dtype))
            if dtype not in OPAQUE:
                assert_bits(hvd.allreduce(zeros.view(dtype), op=hvd.Sum), dtype, zeros)
                continue
            for reduce in reductions if hvd.rank() == 0 else ():
                with pytest.raises(ValueError, match=f"of {name_of(dtype)} cannot be reduced"):
                    reduce(zeros.view(dtype))
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == 2


@pytest.mark.ranks(2)
def test_an_optimizer_names_a_gradient_that_cannot_be_reduced():
    weight = torch.nn.Parameter(torch.ones(2).to(torch.float8_e5m2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 0.1))
    with pytest.raises(ValueError, match="float8_e5m2 cannot be reduced"):
        weight.float().sum().backward()
        optimizer.step()


@pytest.mark.ranks(2)
def test_types_of_one_size_are_told_apart():
    by_size = {}
    for dtype in MOVABLE:
        by_size.setdefault(tensor_of(0, dtype).element_size(), []).append(dtype)
    pairs = [(first, other) for first, *others in by_size.values() for other in others]
    pairs += [(one, plain) for one in by_size[1] for plain in (torch.int8, torch.uint8)]
    pairs += [(torch.float8_e4m3fn, torch.float8_e5m2)]
    for pair in (pair for pair in pairs if pair[0] is not pair[1]):
        message = r"rank 0 sent {}\[.*, rank 1 sent {}\[".format(*map(name_of, pair))
        for send in (hvd.allgather, hvd.alltoall, lambda tensor: hvd.broadcast_(tensor, 0)):
            with pytest.raises(hvd.HorovodMismatchError, match=message):
                send(tensor_of(0, pair[hvd.rank()]))


def model_of(rank, dtypes, views):
    model = torch.nn.Linear(1, 1)
    for dtype in dtypes:
        for view in views:
            model.register_buffer(f"{name_of(dtype)} {view}", tensor_of(rank, dtype, view))
    return model


@pytest.mark.ranks(2)
@pytest.mark.backends("nccl")
def test_a_models_and_an_optimizers_state_may_have_every_type():
    model = model_of(hvd.rank(), MOVABLE, VIEWS)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if hvd.rank() == 1:
        nested = {"nested": list(model.buffers())}  # This one travels as a pickle.
        optimizer.state[model.weight] = dict(model.named_buffers()) | nested
    hvd.broadcast_parameters(model.state_dict(), 1)
    hvd.broadcast_optimizer_state(optimizer, 1)
    state = optimizer.state[model.weight]
    for (name, buffer), pickled in zip(model.named_buffers(), state["nested"], strict=True):
        kind, view = name.split(" ", 1)
        dtype = getattr(torch, kind)
        for tensor in (buffer, state[name], pickled):
            assert_bits(tensor, dtype, bits_of(1, dtype, view))


@pytest.mark.ranks(2)
@pytest.mark.on_cpu
def test_replicas_of_every_type_are_compared():
    hvd.check_replicas(model_of(0, MOVABLE, VIEWS).buffers())
    for dtype in MOVABLE:
        with pytest.raises(hvd.HorovodMismatchError, match="'w' of rank 1"):
            hvd.check_replicas({"w": tensor_of(hvd.rank(), dtype, "with gaps")})


def can_be_loaded(dtype):
    """`load_state_dict` needs `copy_`, which PyTorch 2.1 lacks for the bits types."""
    with contextlib.suppress(RuntimeError):
        return tensor_of(0, dtype).copy_(tensor_of(1, dtype)) is not None
    return False


@pytest.mark.ranks(2)
def test_an_elastic_state_may_have_every_type():
    dtypes = list(filter(can_be_loaded, MOVABLE))
    model = model_of(hvd.rank(), dtypes, ["contiguous"])
    values = [tensor_of(hvd.rank(), dtype, "with gaps") for dtype in dtypes]
    state = hvd.elastic.TorchState(model, values=values)
    state.sync()
    state.save()
    for tensor in (*model.buffers(), *state.values):
        tensor.view(INTEGERS[tensor.element_size()]).zero_()
    state.restore()
    for dtype, buffer, value in zip(dtypes, model.buffers(), state.values, strict=True):
        assert_bits(buffer, dtype, bits_of(0, dtype))
        assert_bits(value, dtype, bits_of(0, dtype, "with gaps"))


@pytest.mark.ranks(2)
def test_a_pickled_tensor_keeps_what_else_it_has():
    tensor = torch.ones(2).to(torch.float8_e4m3fn).requires_grad_()
    tensor.scale = 0.5
    plain, parameter = hvd.allgather_object([tensor, torch.nn.Parameter(tensor)])[1 - hvd.rank()]
    assert (plain.scale, plain.requires_grad, plain.float().tolist()) == (0.5, True, [1, 1])
    assert (type(parameter), parameter.dtype) == (torch.nn.Parameter, tensor.dtype)


@pytest.mark.ranks(2)
@pytest.mark.backends("nccl")
@pytest.mark.parametrize("view", ["contiguous", "transposed"])
def test_torch_distributed_moves_every_type(view):
    rank = hvd.rank()
    with c10d():
        # The group's own methods, since torch.distributed cannot view every complex type as real.
        group = dist.group.WORLD
        for dtype in MOVABLE:
            both = [bits_of(one, dtype, view) for one in range(2)]
            mine, whole = tensor_of(rank, dtype, view), torch.cat(both)

            def blanks():
                return [tensor_of(9, dtype, view) for _ in range(2)]

            def check(work, outputs, expected):
                work.wait()
                for output, bits in zip(outputs, expected, strict=True):
                    assert_bits(output, dtype, bits)

            out = [tensor_of(rank, dtype, view)]
            check(group.broadcast(out[0], 1), out, both[1:])
            check(group.allgather(out := blanks(), mine), out, both)
            check(group.gather(out := blanks() * rank, mine, 1), out, both * rank)
            check(group.alltoall(out := blanks(), [mine, mine]), out, both)
            sent = [tensor_of(one, dtype, view) for one in range(2)] * rank
            check(group.scatter((out := blanks()[:1])[0], sent, 1), out, [both[rank]])
            shares = torch.cat([one.chunk(2)[rank] for one in both])
            check(group.alltoall_base((out := blanks()[:1])[0], mine, [], []), out, [shares])
            out = [torch.zeros_like(whole).view(dtype)]
            check(group._allgather_base(out[0], mine), out, [whole])
            uneven = [blanks()[0][:2], blanks()[0][:3]]
            check(group.allgather(uneven, mine[: 2 + rank]), uneven, [both[0][:2], both[1][:3]])
        dist.all_gather_into_tensor(
            out := torch.empty(2, dtype=torch.float8_e5m2),
            torch.tensor([rank + 1.0]).to(torch.float8_e5m2),
        )
        assert out.float().tolist() == [1, 2]


class Wrapper(torch.Tensor):
    """As DTensor is: it has a shape, and its values are elsewhere."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls._make_wrapper_subclass(cls, args[0].shape)


def odd_tensors():
    """Each with what its refusal says."""
    ones = torch.ones(2, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That they are prototypes, or deprecated.
        yield ones.to_sparse(), "layout torch.sparse_coo"
        yield ones.to_sparse_csr(), "layout torch.sparse_csr"
        yield ones.to_sparse_bsc((1, 1)), "layout torch.sparse_bsc"
        yield torch.nested.nested_tensor([ones, ones[:1]]), "layout nested"
        if hasattr(torch, "jagged"):
            jagged = torch.nested.nested_tensor([ones, ones[:1]], layout=torch.jagged)
            yield jagged, "layout nested"
        if torch.backends.mkldnn.is_available():
            yield ones.to_mkldnn(), "layout torch._mkldnn"
        for dtype in QUANTIZED:
            yield torch.quantize_per_tensor(ones, 0.5, 0, dtype), f"quantized, as {dtype}"
        yield ones.view(torch.qint32), "dtype torch.qint32"
        yield ones.to("meta"), "meta device"
        yield ones.to("meta", torch.float8_e5m2), "meta device"
        yield Wrapper._make_wrapper_subclass(Wrapper, (2, 2)), "no memory"
        yield torch._subclasses.FakeTensorMode().from_tensor(ones), "no memory"
        yield torch._efficientzerotensor(2, 2), "no memory"


@pytest.mark.ranks(2)
@pytest.mark.on_cpu
def test_a_tensor_that_is_not_plain_memory_is_refused_with_the_reason():
    calls = (
        hvd.allreduce,
        hvd.allreduce_async_,
        hvd.allgather,
        hvd.alltoall,
        hvd.reducescatter,
        lambda tensor: hvd.broadcast_(tensor, 0),
        lambda tensor: hvd.grouped_allgather([tensor]),
        lambda tensor: hvd.broadcast_parameters({"w": tensor}, 0),
        lambda tensor: dist.group.WORLD.broadcast(tensor, 0),
        lambda tensor: dist.group.WORLD.allgather([tensor, tensor], tensor),
        lambda tensor: dist.group.WORLD.alltoall_base(tensor, tensor, [], []),
    )
    with c10d():
        for tensor, message in odd_tensors():
            for call in calls:
                with pytest.raises(ValueError, match=message):
                    call(tensor)
    (freed := torch.ones(2)).untyped_storage().resize_(0)  # As FSDP leaves a parameter.
    with pytest.raises((ValueError, RuntimeError), match=r"no memory|storage of size 0"):
        hvd.allreduce_(freed)  # PyTorch 2.1 finds it first.
    with pytest.raises(RuntimeError, match="storage"):
        torch.vmap(hvd.allreduce_async)(torch.ones(2, 2))
    with pytest.raises(ValueError, match="check_replicas: 'w' is on the meta device"):
        hvd.check_replicas({"w": torch.ones(1, device="meta")})
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == 2
