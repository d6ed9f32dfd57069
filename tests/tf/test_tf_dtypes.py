"""Every dtype that this version of TensorFlow has, and values that are not dense tensors."""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import dtypes
from tf_support import evaluate, in_every_mode

import horovod.tensorflow as hvd

pytestmark = [pytest.mark.ranks(2), pytest.mark.only_on("tensorflow")]

UNSIZED = [tf.string, tf.variant, tf.resource]
EVERY_DTYPE = {one.base_dtype for one in vars(dtypes).values() if isinstance(one, tf.DType)}
SIZED = sorted(EVERY_DTYPE.difference(UNSIZED), key=str)
_ARITHMETIC = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32
    float64 complex64 complex128"""
OPAQUE = [dtype for dtype in SIZED if dtype.name not in _ARITHMETIC.split()]
# TensorFlow's own ops cannot have these in a function that XLA compiles.
NOT_IN_XLA = {"qint16", "quint16", "int2", "uint2", "float4_e2m1fn"}


def bytes_of(rank, dtype):
    """Small, so that each is a value of even the narrow types, positive, and no NaN."""
    high = 2 if dtype.name in ("bool", "int2") else 4
    return np.random.default_rng(rank).integers(0, high, (4, 3 * dtype.size), np.uint8)


def tensor_of(rank, dtype):
    return tf.constant(bytes_of(rank, dtype).view(dtype.as_numpy_dtype), dtype)


def assert_bytes(array, expected, dtype):
    np.testing.assert_array_equal(np.asarray(array).view(np.uint8), expected, str(dtype))


def widened(tensor):
    return tf.cast(tensor, tf.int8) if tensor.dtype.name in ("int4", "uint4") else tensor


@in_every_mode
def test_every_type_is_moved_bit_for_bit(mode):
    assert {"float8_e4m3fn", "float8_e5m2", "qint8", "qint32"} <= {one.name for one in OPAQUE}
    chosen = [dtype for dtype in OPAQUE if mode != "xla" or dtype.name not in NOT_IN_XLA]
    chosen.append(tf.float32)
    rank = hvd.rank()

    def collectives():
        mine = [tensor_of(rank, dtype) for dtype in chosen]
        results = [
            hvd.grouped_allgather(mine),
            [hvd.broadcast(tensor, 1) for tensor in mine],
            [hvd.alltoall(tensor) for tensor in mine],
        ]
        assert all([one.dtype for one in row] == chosen for row in results)
        # XLA packs 4-bit values, and TensorFlow does not unpack those that a function returns.
        return tf.nest.map_structure(widened, results) if mode == "xla" else results

    for dtype, *results in zip(chosen, *evaluate(mode, collectives), strict=True):
        both = np.stack([bytes_of(one, dtype) for one in range(2)])
        expected = np.concatenate(both), both[1], np.concatenate(both[:, 2 * rank : 2 * rank + 2])
        for result, its in zip(results, expected, strict=True):
            assert_bytes(result, its, dtype)


@in_every_mode
def test_types_of_one_size_are_told_apart(mode):
    pairs = [("float8_e4m3fn", "float8_e5m2"), ("float8_e5m2", "uint8"), ("qint8", "int8")]
    for pair in pairs + [("int4", "int8")] * hasattr(dtypes, "int4"):
        dtype = getattr(dtypes, pair[hvd.rank()])
        message = r"rank 0 sent {}\[4, 3\], rank 1 sent {}\[4, 3\]".format(*pair)
        with pytest.raises(tf.errors.FailedPreconditionError, match=message):
            evaluate(mode, lambda: hvd.broadcast(tensor_of(0, dtype), 0))


@in_every_mode
def test_a_reduction_names_a_type_that_it_does_not_take(mode):
    kind = tf.errors.InvalidArgumentError if mode == "eager" else TypeError
    reductions = (
        hvd.allreduce,
        hvd.reducescatter,
        functools.partial(hvd.allreduce, compression=hvd.Compression.fp16),
        lambda tensor: hvd.allreduce(tf.IndexedSlices(tensor, tf.range(4))),
    )
    for dtype in OPAQUE if hvd.rank() == 0 else ():
        for reduce in reductions:
            with pytest.raises(kind, match=f"of {dtype.name} cannot be reduced"):
                evaluate(mode, lambda: reduce(tensor_of(0, dtype)))
    assert hvd.allreduce(1, op=hvd.Sum) == 2


@in_every_mode
def test_what_has_no_fixed_size_is_refused_by_name(mode):
    kind = tf.errors.InvalidArgumentError if mode == "eager" else TypeError
    values = {
        "string": (kind, lambda: tf.constant(["text"])),
        "variant": (kind, tf.raw_ops.OptionalNone),
        "resource": (kind, lambda: tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])),
        "SparseTensor": (ValueError, lambda: tf.SparseTensor([[0]], [1.0], [2])),
        "RaggedTensor": (ValueError, lambda: tf.ragged.constant([[1], [2, 3]])),
    }
    for name, (kind, make) in values.items():
        for send in (hvd.allreduce, hvd.allgather, hvd.alltoall, lambda x: hvd.broadcast(x, 0)):
            with pytest.raises(kind, match=f" {name} cannot be sent"):
                evaluate(mode, lambda: send(make()))
    if mode == "xla":
        with pytest.raises(TypeError, match=r"cannot send a tensor of qint16; set jit_compile"):
            evaluate(mode, lambda: hvd.allgather(tensor_of(0, tf.qint16)))


def test_the_op_itself_refuses_a_string():
    from horovod.tensorflow import _call, _library, _ops

    with pytest.raises(tf.errors.InvalidArgumentError, match="type cannot be sent"):
        _library.ops.horovod_ng_allgather([tf.constant(["a"])], _ops._as_tensor(_call.OpCall(1, 0)))


def variables_of(rank):
    """Of each type for which TensorFlow has variables."""
    variables = []
    for dtype in SIZED:
        with contextlib.suppress(tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
            variables.append(tf.Variable(tensor_of(rank, dtype)))
    assert {"float8_e4m3fn", "qint8"} <= {one.dtype.name for one in variables}
    return variables


@pytest.mark.parametrize("way", ["broadcast_variables", "elastic"])
def test_variables_of_every_type_are_broadcast_and_compared(way):
    variables = variables_of(hvd.rank())
    for variable in variables:
        with pytest.raises(RuntimeError, match="of rank 1 on a differs from rank 0's"):
            hvd.check_replicas([variable])
    if way == "elastic":
        hvd.elastic.TensorFlowState(variables).sync()
    else:
        hvd.broadcast_variables(variables, 0)
    hvd.check_replicas(variables)
    for variable in variables:
        assert_bytes(variable, bytes_of(0, variable.dtype), variable.dtype)


@pytest.mark.only_on("tensorflow", "keras-torch")
def test_keras_moves_float8_and_does_not_reduce_it():
    import horovod.keras as on_keras
    from horovod.keras._flavour import backend

    is_torch = backend.adapter is not hvd
    value = tensor_of(hvd.rank(), dtypes.float8_e5m2)
    if is_torch:
        import torch

        value = torch.from_numpy(bytes_of(hvd.rank(), value.dtype)).view(torch.float8_e5m2)
    result = on_keras.broadcast(value, 1)
    assert result.dtype == value.dtype
    bits = result.view(torch.uint8) if is_torch else result
    assert_bytes(bits, bytes_of(1, dtypes.float8_e5m2), value.dtype)
    with pytest.raises(Exception, match="float8_e5m2 cannot be reduced"):
        on_keras.allreduce(value)
