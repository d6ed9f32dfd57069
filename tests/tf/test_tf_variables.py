"""Broadcasts of what is not a numeric variable of a fixed shape."""

import numpy as np
import pytest
import tensorflow as tf

import horovod.tensorflow as hvd
from harness import slow

pytestmark = [pytest.mark.ranks(3), pytest.mark.only_on("tensorflow")]
v1 = tf.compat.v1


def odd_values(rank):
    return [
        f"rank {rank}\0".encode() * rank,
        np.array([[b"\xff" * rank, b""]], object),
        np.full([2] * rank, rank, "float32"),
        np.arange(2 * rank).reshape(rank, 2),
        np.float32(rank),
    ]


def odd_variables():
    shapes = [], [1, 2], None, [None, 2], []
    pairs = zip(odd_values(hvd.rank()), shapes, strict=True)
    return [tf.Variable(value, shape=tf.TensorShape(shape)) for value, shape in pairs]


def assert_are_of(rank, values):
    for found, expected in zip(values, odd_values(rank), strict=True):
        assert np.shape(found) == np.shape(expected)
        assert np.all(found == expected)


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("root", [slow(0), 2])
def test_strings_and_unknown_shapes(mode, root):
    variables = odd_variables()
    compiled = tf.function if mode == "function" else lambda function: function
    compiled(lambda: [hvd.broadcast_variables(variables, root)][:0])()
    assert_are_of(root, [variable.numpy() for variable in variables])


def test_strings_and_unknown_shapes_in_a_session():
    with tf.Graph().as_default():
        variables = odd_variables()
        with v1.train.MonitoredSession(hooks=[hvd.BroadcastGlobalVariablesHook(1)]) as session:
            assert_are_of(1, session.run(variables))


def test_strings_and_unknown_shapes_in_an_elastic_state():
    variables = odd_variables()
    state = hvd.elastic.TensorFlowState(variables)
    for rank, act in (hvd.rank(), state.restore), (0, state.sync), (0, state.restore):
        act()
        assert_are_of(rank, [variable.numpy() for variable in variables])


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_lookup_tables(mode):
    tables = [
        tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
        tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "empty", "deleted"),
    ]
    for table in tables:
        table.insert(["all", f"{hvd.rank()}"], tf.constant([hvd.rank(), 7], tf.int64))
    start = tf.lookup.KeyValueTensorInitializer(["all", "1"], tf.constant([1, 7], tf.int64))
    tables.append(tf.lookup.StaticHashTable(start, -1))
    compiled = tf.function if mode == "function" else lambda function: function
    compiled(lambda: [hvd.broadcast_variables(tables, 1)][:0])()
    for table in tables:
        assert table.lookup(tf.constant(["all", "0", "1"])).numpy().tolist() == [1, -1, 7]


def test_what_is_no_variable_is_named():
    with pytest.raises(TypeError, match="has a float, which is not a variable"):
        hvd.broadcast_variables([1.0], 0)
