"""The drift guard and the autotuner, in a script's own loop."""

import contextlib
import csv
import os
import tempfile
import threading
import warnings
from unittest import mock

import pytest
import tensorflow as tf
from tf_support import HAS_XLA

import horovod.tensorflow as hvd
from harness import eventually, wide
from horovod.common import _core, exchange
from horovod.common.exceptions import HorovodMismatchError
from horovod.tensorflow._optim import watch

pytestmark = [pytest.mark.ranks(3), pytest.mark.only_on("tensorflow")]
v1 = tf.compat.v1
FIRST_CHECK = 19  # The call before which the weights after step 10 are compared.
MESSAGE = r"after step {}, 'last' on rank 1 differs from rank 0's \(1 of 2 tensors differ\)"
QUICK = {
    "HOROVOD_AUTOTUNE": 1,
    "HOROVOD_AUTOTUNE_WARMUP_SAMPLES": 1,
    "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE": 1,
    "HOROVOD_BUCKET_BYTES": 1,
}


@contextlib.contextmanager
def no_alarm():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(drifted|equally often|AUTOTUNE)")
        yield


def weights(offset=0.0, make=tf.Variable):
    return [make([1.0, 2.0], name="first"), make([3.0 + offset], name="last")]


def loss_of(variables):
    return sum(tf.reduce_sum(variable) for variable in variables) * (hvd.rank() + 1.0)


def stepper(mode, variables, wraps="tape", **options):
    """Each step lowers every weight by 1/64 of the mean of 1, 2... over the ranks."""
    optimizer = v1.train.GradientDescentOptimizer(1 / 64)
    if wraps != "tape":
        optimizer = hvd.DistributedOptimizer(optimizer, **options)

    def step():
        with tf.GradientTape() as tape:
            loss = loss_of(variables)
        tape = tape if wraps == "optimizer" else hvd.DistributedGradientTape(tape, **options)
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    return step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")


def repeat(step, count):
    for _ in range(count):
        step()


@pytest.mark.parametrize("mode", ["eager", "function", *["xla"] * HAS_XLA])
@pytest.mark.parametrize("wraps", ["tape", wide("optimizer"), wide("both")])
def test_a_drift_is_named_within_100_steps(mode, wraps):
    variables = weights()
    step = stepper(mode, variables, wraps)
    with no_alarm():
        repeat(step, 11)
        variables[1].assign_add([hvd.rank() % 2])
        repeat(step, 97)
    with pytest.warns(RuntimeWarning, match=MESSAGE.format(100)):
        step()


@pytest.mark.parametrize(
    ("wraps", "passes"), [("optimizer", 1), wide("optimizer", 2), wide("tape", 1)]
)
def test_a_session_counts_only_its_steps(wraps, passes):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        variables = weights(hvd.rank() % 2, v1.Variable)
        optimizer = v1.train.MomentumOptimizer(0.1, 0.9)
        if wraps == "tape":
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = loss_of(variables)
            pairs = zip(tape.gradient(loss, variables), variables, strict=True)
            step = optimizer.apply_gradients(pairs)
        else:
            optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=passes)
            step = optimizer.minimize(loss := loss_of(variables))
        session.run(v1.global_variables_initializer())
        graph.finalize()
        with no_alarm():
            for _ in range((FIRST_CHECK - 1) * passes):
                session.run(step)
                repeat(lambda: session.run(loss), hvd.rank())
        with pytest.warns(RuntimeWarning, match=MESSAGE.format(10)):
            session.run(step)


@pytest.mark.ranks(3, HOROVOD_DRIFT_CHECK="raise")
def test_it_can_raise_and_counts_steps_not_passes():
    step = stepper("eager", weights(hvd.rank() % 2), "optimizer", backward_passes_per_step=2)
    repeat(step, 2 * (FIRST_CHECK - 1))
    with pytest.raises(HorovodMismatchError, match=MESSAGE.format(10)):
        step()


@pytest.mark.ranks(3, HOROVOD_DRIFT_CHECK="off")
def test_it_can_be_turned_off():
    step, before = stepper("function", weights(hvd.rank())), _core.counters().operations
    with no_alarm():
        repeat(step, FIRST_CHECK)
    assert _core.counters().operations - before == 2 * FIRST_CHECK


@pytest.mark.parametrize("mode", ["eager", wide("function")])
def test_no_alarm_for_a_late_broadcast_or_for_local_and_untrained_variables(mode):
    shared, own, untrained = (tf.Variable(1.0 + hvd.rank()) for _ in range(3))
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1))
    optimizer.register_local_var(own)

    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = shared * own * untrained
        for _ in range(2):
            gradients = hvd.DistributedGradientTape(tape).gradient(loss, [shared, own, untrained])
        optimizer.apply_gradients(zip(gradients, [shared, own], strict=False))

    step = step if mode == "eager" else tf.function(step)
    with no_alarm():
        step()
        hvd.broadcast_variables([shared], 0)
        repeat(step, FIRST_CHECK)


@pytest.mark.parametrize("steps", [(0, 1, 1), wide((3, 12, 30))], ids=str)
def test_the_guard_starts_again_after_a_join(steps):
    variables = weights()
    step = stepper("function", variables)
    with no_alarm():
        repeat(step, steps[hvd.rank()])
        hvd.broadcast_variables(variables, int(hvd.join()))
        repeat(step, FIRST_CHECK + 1)
    variables[1].assign_add([hvd.rank() % 2])
    with pytest.warns(RuntimeWarning, match=MESSAGE.format(100)):
        repeat(step, 100)


@pytest.mark.wide
def test_only_the_process_set_is_compared():
    ends, variables = hvd.add_process_set([0, 2]), weights(hvd.rank() % 2)
    step = stepper("function", variables, process_set=ends)
    with no_alarm():
        repeat(step, FIRST_CHECK)
    variables[0].assign_add([hvd.rank(), 0])
    with pytest.warns(match="'first' on rank 2") if ends.included() else no_alarm():
        repeat(step, 100)


@pytest.mark.wide
def test_calls_that_take_no_step_on_one_rank_cause_no_hang():
    inner = stepper("function", weights())
    step = tf.function(lambda trains: tf.cond(trains, inner, lambda: None))
    with pytest.warns(RuntimeWarning, match="equally often"):
        for number in range(FIRST_CHECK + 2):
            step(tf.constant(True))
            if number == 5 and hvd.rank() == 0:
                step(tf.constant(False))


@pytest.mark.wide
def test_a_step_can_be_saved_and_differentiated():
    module = tf.Module()
    module.weights = weights()
    module.step = stepper("function", module.weights)
    module.step()

    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            loss = loss_of(module.weights) * x
        return hvd.DistributedGradientTape(tape).gradient(loss, module.weights)[1]

    x = tf.constant(1.0)
    with tf.GradientTape() as outer:
        outer.watch(x)
        y = slope(x)
    assert outer.gradient(y, x) == hvd.rank() + 1
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        loaded = tf.saved_model.load(folder)
    loaded.step()
    assert loaded.weights[1].numpy() == 3 - 2 * 2 / 64


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
def test_both_checksums_see_one_element(dtype):
    one, other = (tf.cast(tf.constant([1.0, last]), dtype) for last in (2.0, -2.0))
    for checksum in watch._host_checksum, watch._device_checksum:
        assert int(checksum(one)) == int(checksum(one + 0)) != int(checksum(other))


@pytest.mark.ranks(3, **QUICK)
@pytest.mark.only_on("tensorflow", wide=["tensorflow-gloo"])
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("passes", [1, wide(2)])
def test_a_bad_start_is_left_and_the_results_stay_right(mode, passes):
    # By this clock, a step takes as long as it has operations; and each rank's runs differently.
    def clock():
        return _core.counters().operations * (1 + hvd.rank())

    variables, operations = [tf.Variable([float(i)]) for i in range(4)], []
    step = stepper(mode, variables, "optimizer", backward_passes_per_step=passes)
    with tempfile.NamedTemporaryFile("r") as log, no_alarm():
        os.environ["HOROVOD_AUTOTUNE_LOG"] = log.name
        with mock.patch.object(exchange, "perf_counter", clock):
            for _ in range(32):
                hvd.allgather_object(None)
                before = _core.counters().operations
                repeat(step, passes)
                operations.append(_core.counters().operations - before)
        rows = list(csv.DictReader(log))
    assert (operations[0], operations[-1]) == (1 + 4, 1 + 1)
    assert [variable.numpy().item() for variable in variables] == [i - passes for i in range(4)]
    if hvd.rank() == 0:
        assert (rows[-1]["chosen"], rows[-1]["bucket_bytes"]) == ("1", str(16 << 20))


@pytest.mark.ranks(2, **QUICK)
def test_a_tuned_bucket_completes_before_the_last_gradient_exists():
    first, last = tf.Variable(1.0), tf.Variable(2.0)
    queue = tf.queue.FIFOQueue(1, tf.float32, [])

    @tf.custom_gradient
    def gate(x):
        return tf.identity(x), lambda gradient: gradient * queue.dequeue()

    @tf.function
    def gradients():
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = gate(first) * last
        return tape.gradient(loss, [first, last])

    def open_the_gate():
        try:
            eventually(lambda: _core.counters().operations == before + 2)
            overlapped.append(True)
        finally:
            queue.enqueue(1.0)

    before, overlapped = _core.counters().operations, []
    threading.Thread(target=open_the_gate).start()
    assert (list(map(float, gradients())), overlapped) == ([2, 1], [True])


@pytest.mark.ranks(2, **QUICK)
@pytest.mark.wide
def test_sparse_and_missing_gradients_while_tuning():
    table, branch = tf.Variable(tf.zeros([3, 1])), tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.gather(table, [hvd.rank()]) + (branch if hvd.rank() else 0)
        variables = [table, branch]
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    repeat(step, 20)
    assert (table.numpy().ravel().tolist(), branch.numpy()) == ([-10, -10, 0], -10)


@pytest.mark.ranks(2, **QUICK)
@pytest.mark.wide
@pytest.mark.parametrize("mode", ["session", *["xla"] * HAS_XLA])
def test_what_cannot_be_tuned_says_so(mode):
    with pytest.warns(match="AUTOTUNE is set, but .*" + ("XLA" if mode == "xla" else "v1 graph")):
        if mode == "xla":
            stepper(mode, weights())()
        else:
            with tf.Graph().as_default():
                stepper("eager", weights())()
