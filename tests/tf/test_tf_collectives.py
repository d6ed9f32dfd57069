import time

import numpy as np
import pytest
import tensorflow as tf
from tf_support import HAS_XLA, MODES, assert_equal, evaluate, everyones, in_every_mode

import horovod.tensorflow as hvd
from horovod.common import _core
from horovod.common.collectives import barrier

pytestmark = [pytest.mark.ranks(3), pytest.mark.only_on("tensorflow")]

DTYPES = [
    tf.bool, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64,
    tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128,
]  # fmt: skip
REDUCTIONS = {hvd.Average: np.mean, hvd.Sum: np.sum, hvd.Min: np.min, hvd.Max: np.max}
REDUCTIONS[hvd.Product] = np.prod
NOT_COMPILED = ["eager", "function", "session"]


@in_every_mode
@pytest.mark.only_on("tensorflow", "tensorflow-gloo")
def test_every_collective_on_every_type(mode):
    rank, size = hvd.rank(), hvd.size()
    stacks = [everyones((size * 2, 3), dtype.as_numpy_dtype) for dtype in DTYPES]

    def collectives():
        mine = [tf.constant(stack[rank]) for stack in stacks]
        return [
            hvd.grouped_allreduce(mine, op=hvd.Sum),
            hvd.grouped_allgather(mine),
            hvd.grouped_reducescatter(mine, op=hvd.Sum),
            [hvd.broadcast(tensor, 1) for tensor in mine],
            [hvd.alltoall(tensor) for tensor in mine],
        ]

    sums = [stack.sum(0).astype(stack.dtype) for stack in stacks]
    share = slice(2 * rank, 2 * rank + 2)
    expected = [
        sums,
        [np.concatenate(stack) for stack in stacks],
        [total[share] for total in sums],
        [stack[1] for stack in stacks],
        [np.concatenate(stack[:, share]) for stack in stacks],
    ]
    assert_equal(evaluate(mode, collectives), expected)


@in_every_mode
def test_ops_scales_scalars_and_empty_tensors(mode):
    stack = everyones((4,), np.float64)
    scales = {"prescale_factor": 0.1, "postscale_factor": 3}  # The first is no float32.

    def collectives():
        mine = tf.constant(stack[hvd.rank()])
        return (
            [hvd.allreduce(mine, op=op, **scales) for op in REDUCTIONS],
            [hvd.allreduce(mine[0], op=hvd.Sum), hvd.allgather(mine[0]), hvd.allreduce(mine[:0])],
            hvd.reducescatter(mine, op=hvd.Max),
            hvd.allreduce(tf.constant(1 + 2**-14), compression=hvd.Compression.fp16),
        )

    reduced, small, share, compressed = evaluate(mode, collectives)
    expected = [reduce(stack * 0.1, 0) * 3 for reduce in REDUCTIONS.values()]
    np.testing.assert_allclose(reduced, expected, rtol=1e-14, atol=1e-15)
    assert_equal(small, [stack[:, 0].sum(), stack[:, 0], np.zeros(0)])
    assert_equal(share, np.array_split(stack.max(0), hvd.size())[hvd.rank()])
    assert_equal(compressed, np.float32(1))


@pytest.mark.parametrize("mode", NOT_COMPILED)
def test_the_gradient_of_an_alltoall_in_equal_shares_of_unequal_tensors(mode):
    def gradient():
        own = tf.zeros(3 * (hvd.rank() + 1))
        with tf.GradientTape() as tape:
            tape.watch(own)
            received = hvd.alltoall(own)
        return tape.gradient(received, own, tf.fill([6], float(hvd.rank())))

    assert evaluate(mode, gradient).tolist() == np.repeat([0, 1, 2], hvd.rank() + 1).tolist()


@pytest.mark.parametrize(("dtype", "wide"), [("uint8", "float32"), ("int32", "float64")])
def test_the_average_of_integer_slices_loses_nothing(dtype, wide):
    average = hvd.allreduce(tf.IndexedSlices(tf.constant([1, 2], dtype), [0, 1], [2]))
    assert average.dtype == wide
    np.testing.assert_allclose(tf.convert_to_tensor(average), [1, 2], 1e-6)


@pytest.mark.parametrize("mode", NOT_COMPILED)
def test_unequal_rows_and_slices(mode):
    rank = hvd.rank()

    def collectives():
        slices = tf.IndexedSlices(tf.fill([rank, 2], 3.0), tf.range(rank), tf.constant([4, 2]))
        reduced, dense = hvd.grouped_allreduce([slices, tf.constant(3.0 * rank)])
        assert isinstance(reduced, tf.IndexedSlices)
        return [
            hvd.allgather(tf.fill([rank], rank)),
            *hvd.alltoall(tf.range(3) + 10 * rank, [0, 1, 2]),
            tf.convert_to_tensor(reduced)[:, 0],
            dense,
        ]

    received = [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]][rank]
    expected = [[1, 2, 2], received, [rank] * 3, [2, 1, 0, 0], 3]
    assert [result.tolist() for result in evaluate(mode, collectives)] == expected


def test_inputs_are_left_as_they_are():
    variable, tensor = tf.Variable(tf.ones(100)), tf.ones(100)

    def sums():
        twice = variable * 2
        return [hvd.allreduce(one, op=hvd.Sum) for one in (variable, tensor, twice)] + [twice]

    for function in (sums, tf.function(sums)):
        assert [float(one[0]) for one in (*function(), variable, tensor)] == [3, 3, 6, 2, 1, 1]


def test_shapes_are_inferred():
    @tf.function(input_signature=[tf.TensorSpec([None, 4]), tf.TensorSpec([]), tf.TensorSpec(None)])
    def shapes(matrix, scalar, unknown):
        for same in (hvd.allreduce(matrix[0]), hvd.broadcast(matrix[0], 0)):
            assert same.shape == [4]
        for ragged in (hvd.allgather, hvd.alltoall, hvd.reducescatter):
            assert ragged(tf.zeros([6, 4])).shape.as_list() == [None, 4]
            assert ragged(unknown).shape.rank is None
        assert hvd.allgather(scalar).shape.as_list() == [None]
        assert hvd.alltoall(matrix, [1, 1, 1])[1].shape.as_list() == [None]
        assert hvd.rank_op().shape == []

    shapes.get_concrete_function()


@in_every_mode
def test_gradients(mode):
    """Against those of the sum of all ranks' losses in one process."""
    rank, size = hvd.rank(), hvd.size()
    stack = everyones((6, 2), np.float64, seed=1)
    scales = {"prescale_factor": -0.5, "postscale_factor": 3.0}
    in_tf = [tf.reduce_mean, tf.reduce_sum, tf.reduce_min, tf.reduce_max, tf.reduce_prod]
    cases = [  # What a rank calls, what that gives on rank r, and Horovod's factor.
        (hvd.allgather, lambda s, r: tf.reshape(s, [-1, 2]), 1 / size),
        (lambda t: hvd.broadcast(t, 1), lambda s, r: s[1], 1 / size),
        (hvd.alltoall, lambda s, r: tf.reshape(s[:, 2 * r : 2 * r + 2], [-1, 2]), 1),
        (hvd.reducescatter, lambda s, r: tf.reduce_mean(s, 0)[2 * r : 2 * r + 2], size),
        (
            lambda t: hvd.grouped_allreduce([t, tf.range(2), t])[0],
            lambda s, r: tf.reduce_mean(s, 0),
            1,
        ),
    ]
    for op, reduce in zip(REDUCTIONS, in_tf, strict=True):
        cases.append((
            lambda t, op=op: hvd.allreduce(t, op=op, **scales),
            lambda s, r, reduce=reduce: reduce(s * -0.5, 0) * 3,
            1,
        ))  # fmt: skip
    if mode != "xla":
        cases += [
            (
                lambda t: hvd.allgather(t[:rank]),
                lambda s, r: tf.concat([s[1, :1], s[2, :2]], 0),
                1 / 3,
            ),
            (
                lambda t: hvd.alltoall(t, [1, 0, 5])[0],
                lambda s, r: s[:, [0, 1, 1][r] : [1, 1, 6][r]],
                1,
            ),
        ]

    def gradient(function, values):
        tensor = tf.constant(values)
        with tf.GradientTape() as tape:
            tape.watch(tensor)
            total = function(tensor)
        return tape.gradient(total, tensor)

    def loss(output, r):
        return tf.reduce_sum((output * (r + 1) + 1) ** 3)

    actual = evaluate(
        mode, lambda: [gradient(lambda t: loss(call(t), rank), stack[rank]) for call, _, _ in cases]
    )
    for found, (_, joint, factor) in zip(actual, cases, strict=True):
        whole = gradient(lambda s: sum(loss(joint(s, r), r) for r in range(size)), stack)
        np.testing.assert_allclose(found, whole[rank] * factor, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("compiles", [False, *[True] * HAS_XLA])
def test_the_gradient_of_a_function_and_of_a_gradient(compiles):
    x = tf.constant(hvd.rank() + 1.0)
    square = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum) ** 2, jit_compile=compiles)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = square(x)
        first = inner.gradient(y, x)
    assert (float(first), float(outer.gradient(first, x))) == (2 * 6 * 3, 2 * 3 * 3)


@in_every_mode
def test_process_sets_and_the_ops_that_tell_a_ranks_place(mode):
    ends = hvd.add_process_set([0, 2])
    number = ends.process_set_id

    def collectives():
        place = [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()]
        place += [hvd.size_op(number), hvd.process_set_included_op(number)]
        if not ends.included():
            return [*place, hvd.allreduce(3)]
        mine = tf.constant(hvd.rank())
        return [
            *place,
            hvd.allreduce(mine, process_set=ends),
            hvd.broadcast(mine, 2, process_set=ends),
            hvd.allreduce(3),
        ]

    expected = [hvd.rank(), 3, hvd.rank(), 3, 2, *([1, 1, 2] if ends.included() else [0]), 3]
    assert evaluate(mode, collectives) == expected
    assert hvd.process_set_included_op(99) == hvd.HOROVOD_PROCESS_SET_ERROR_UNKNOWN_SET


@pytest.mark.parametrize("mode", ["function", "session"])
def test_ranks_may_run_independent_ops_in_any_order(mode):
    """Each op waits for the input of the one before, in an order that is this rank's own."""
    order = np.random.default_rng(hvd.rank()).permutation(30)

    def collectives():
        results, last = {}, tf.random.uniform([])
        for number in order:
            last = last * 0 + float(number)
            results[int(number)] = hvd.allreduce(last, op=hvd.Sum, name=f"tensor {number}")
        return results

    assert evaluate(mode, collectives) == {number: 3 * number for number in range(30)}


def test_independent_ops_are_fused():
    sums = tf.function(lambda x: [hvd.allreduce(x + i, op=hvd.Sum) for i in range(200)])
    sums.get_concrete_function(tf.zeros(8))
    fewest = 200
    for _ in range(5):
        before = _core.counters().backend_calls
        assert [int(one[0]) for one in sums(tf.zeros(8))] == list(range(0, 600, 3))
        fewest = min(fewest, _core.counters().backend_calls - before)
    assert fewest <= 10


def test_an_op_runs_even_where_its_result_is_unused_and_whatever_else_a_rank_has_traced():
    @tf.function
    def step(x):
        if hvd.rank() == 0:
            x = tf.cond(x[0] > 0, lambda: x, lambda: -x)
        total = tf.cond(x[0] > 0, lambda: hvd.allreduce(x[0], op=hvd.Sum), lambda: x[0])
        constant = hvd.allreduce(tf.constant(1.0), op=hvd.Sum)
        return total + constant if hvd.rank() == 0 else x[0]

    for length in range(1, 4):
        assert step(tf.ones(length if hvd.rank() == 0 else 1)) == (6 if hvd.rank() == 0 else 1)


@pytest.mark.parametrize("mode", MODES)
def test_the_iterations_of_nested_loops_are_kept_apart(mode):
    def loop(body, first):
        start = (tf.constant(0), first)
        return tf.while_loop(lambda i, _: i < 6, lambda i, x: (i + 1, body(i, x)), start)[1]

    def inner(i, outer):
        return outer + loop(lambda j, x: x + hvd.allreduce(i * j, op=hvd.Sum) * j, tf.constant(0))

    time.sleep(0.02 * hvd.rank())
    expected = sum(3 * i * j * j for i in range(6) for j in range(6))
    assert evaluate(mode, lambda: loop(inner, tf.constant(0))) == expected


def test_a_function_that_is_called_twice_within_another():
    mean = tf.function(hvd.allreduce)
    outer = tf.function(lambda x: (mean(x), mean(x * 2), hvd.allreduce(x * 3)))
    for _ in range(20):
        assert list(map(float, outer(tf.constant(float(hvd.rank()))))) == [1, 2, 3]


def test_names_follow_their_scope_unless_told_not_to():
    @tf.function
    def sums():
        with tf.name_scope(f"rank{hvd.rank()}"):
            first = hvd.allreduce(1, op=hvd.Sum, name="x", ignore_name_scope=True)
        results = {}
        for scope in ("ab", "ba")[hvd.rank() % 2]:
            with tf.name_scope(scope):
                results[scope] = hvd.allreduce(ord(scope), name="x")
        return [first, results["a"], results["b"]]

    assert list(map(int, sums())) == [3, 97, 98]


@in_every_mode
def test_a_mismatch_raises_on_every_rank_and_the_job_goes_on(mode):
    def collectives():
        wrong = hvd.allreduce(tf.ones(1 + hvd.rank() // 2), name="odd")
        return [wrong, *(hvd.allreduce(tf.random.uniform([])) for _ in range(5))]

    with pytest.raises(tf.errors.FailedPreconditionError, match=r"'odd'.*rank 2 sent float32\[2\]"):
        evaluate(mode, collectives)
    assert hvd.allreduce(1, op=hvd.Sum) == 3


def test_bad_arguments():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"splits is \[1, 1, 2\]"):
        hvd.alltoall(tf.ones(3), [1, 1, 2])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"splits is \[\]"):
        hvd.alltoall(tf.ones(3), [])
    with pytest.raises(tf.errors.InvalidArgumentError, match="root_rank is 7"):
        tf.function(lambda: hvd.broadcast(1, 7))()
    with pytest.raises(tf.errors.InvalidArgumentError, match="string"):
        hvd.allgather(["text"])
    with pytest.raises(TypeError, match="root_rank must be ints"):
        hvd.broadcast(1, 0.5)
    with pytest.raises(TypeError, match="list of tensors"):
        hvd.grouped_allreduce(tf.ones(2))
    with pytest.raises(ValueError, match="is not registered"):
        hvd.allreduce(1, process_set=hvd.ProcessSet([0]))
    with pytest.raises(NotImplementedError, match="sparse_as_dense"):
        hvd.allreduce(tf.IndexedSlices(tf.ones(1), [0]), op=hvd.Max)
    with pytest.raises(NotImplementedError, match="sparse_as_dense"):  # Before anything is sent.
        hvd.grouped_allreduce([tf.constant(1), tf.IndexedSlices(tf.ones(1), [0])], op=hvd.Adasum)
    assert hvd.grouped_allreduce([]) == hvd.grouped_allgather([]) == []


@pytest.mark.parametrize("compiles", [False, *["xla"] * HAS_XLA])
def test_a_batch_size_that_is_not_known_when_tracing(compiles):
    @tf.function(input_signature=[tf.TensorSpec([None, 2])], jit_compile=bool(compiles))
    def collectives(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            gathered = hvd.allgather(x)
        return hvd.allreduce(x), gathered, hvd.reducescatter(x), tape.gradient(gathered, x)

    for rows in (3, 4):
        stack = everyones((rows, 2)) * 3
        mean = stack.mean(0)
        expected = mean, np.concatenate(stack), np.array_split(mean, 3)[hvd.rank()], mean * 0 + 1
        assert_equal(collectives(stack[hvd.rank()]), expected)


def test_what_xla_cannot_do_is_refused():
    def compiled(function, *specs):
        return tf.function(function, jit_compile=True, input_signature=specs)

    if not HAS_XLA:
        with pytest.raises(ValueError, match=r"older than 2\.19; set jit_compile=False"):
            compiled(lambda: hvd.allreduce(1.0)).get_concrete_function()
        return
    with pytest.raises(ValueError, match=r"with splits.*set jit_compile=False"):
        compiled(lambda: hvd.alltoall(tf.ones(3), [1, 1, 1]))()
    with pytest.raises(ValueError, match="number of dimensions must be known"):
        compiled(lambda x: hvd.allreduce(x) + 1, tf.TensorSpec(None))(tf.ones(1))
    with pytest.raises(tf.errors.FailedPreconditionError, match="different numbers of rows"):
        compiled(lambda: hvd.allgather(tf.ones(hvd.rank() + 1)))()


@pytest.mark.parametrize("mode", NOT_COMPILED)
def test_join(mode):
    for step in range(hvd.rank()):
        assert evaluate(mode, lambda: hvd.allreduce(3.0)) == 2 - step
    assert evaluate(mode, hvd.join) == 2


def test_a_rank_that_leaves_fails_the_others_graphs():
    barrier()
    if hvd.rank() != 1:
        with pytest.raises(tf.errors.UnknownError, match="rank 1"):
            tf.function(lambda: [hvd.allreduce(1.0), hvd.allgather(1)])()
    hvd.shutdown()
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"hvd\.init"):
        hvd.allreduce(1.0)
    hvd.init(comm=range(3))


@pytest.mark.parametrize("mode", ["eager", "function", *["xla"] * HAS_XLA])
def test_variables_are_broadcast(mode):
    variables = [tf.Variable(tf.fill([2], hvd.rank())), tf.Variable(hvd.rank() == 1)]
    assert_equal(evaluate(mode, lambda: hvd.broadcast_(variables, 1)), [np.int32([1, 1]), True])
    variables[0].assign_add([hvd.rank()] * 2)
    evaluate(mode, lambda: (hvd.broadcast_variables(variables, 2), tf.constant(0))[1])
    assert_equal([variable.numpy() for variable in variables], [np.int32([3, 3]), True])


def test_lists_of_variables_that_differ_are_named():
    with pytest.raises(
        RuntimeError, match=r"rank 1 has variable 1, float32\[\] where rank 0 has no"
    ):
        hvd.broadcast_variables([tf.Variable(0.0) for _ in range(1 + hvd.rank())], 0)


def test_objects():
    assert hvd.broadcast_object({"a": hvd.rank()}, 2) == {"a": 2}
    assert hvd.broadcast_object_fn(1)(hvd.rank()) == 1
    assert hvd.allgather_object("x" * hvd.rank()) == ["", "x", "xx"]
