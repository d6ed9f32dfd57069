"""Variables that each rank holds a part of, against one process that holds them all."""

import numpy as np
import pytest
from keras_support import Broadcast, adam, first_on_pytorch, fit, net, on_tensorflow

import horovod.keras as hvd
from harness import slow
from horovod.keras._flavour import FRAMEWORK, IS_KERAS_3, keras, value_of

pytestmark = [
    pytest.mark.ranks(3),
    pytest.mark.only_on("tensorflow", "keras-torch", wide=["tf-keras"]),
]
SCALER = keras.mixed_precision.LossScaleOptimizer
make_variable = keras.Variable if IS_KERAS_3 else keras.backend.variable
make_tensor = keras.ops.convert_to_tensor if IS_KERAS_3 else keras.backend.constant


def values_of(variables):
    return [np.array(value_of(variable)).tolist() for variable in variables]


def train(optimizer, ranks, is_wrapped, overflows=False, traces=False):
    """Rank r has r shards, of different sizes. Returns the shared variable, and each rank's."""
    shared = make_variable(np.ones(2, "float32"))
    shards = {r: [make_variable(np.ones(r + i, "float32")) for i in range(r)] for r in ranks}
    variables = [*(one for own in shards.values() for one in own), shared]
    holder = getattr(optimizer, "inner_optimizer", optimizer)
    for variable in variables[:-1] if is_wrapped else ():
        (optimizer if hasattr(optimizer, "register_local_var") else holder).register_local_var(
            variable
        )

    def step(gradients):
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    if traces:
        step = __import__("tensorflow").function(step)
    for number in range(4):
        scale = np.inf if overflows and number == 1 else 1
        local = [
            np.full(one.shape, (r + number) * (scale if r == 2 else 1) / len(ranks))
            for r, own in shards.items()
            for one in own
        ]
        gradients = [*local, np.full(2, np.mean(ranks) + number)]
        step([make_tensor(gradient.astype("float32")) for gradient in gradients])
    return values_of([shared])[0], {r: values_of(own) for r, own in shards.items()}


def clipping(**options):
    return keras.optimizers.SGD(0.1, global_clipnorm=2.0, **options)


def check(make, **options):
    shared, shards = train(make(hvd.DistributedOptimizer), [hvd.rank()], True, **options)
    assert hvd.allgather_object(shared) == [shared] * 3
    options["traces"] = False
    expected, all_shards = train(make(lambda plain: plain), [0, 1, 2], False, **options)
    assert shared == pytest.approx(expected, 1e-5)
    assert shared != [1, 1]
    for found, own in zip(shards[hvd.rank()], all_shards[hvd.rank()], strict=True):
        assert found == pytest.approx(own, 1e-5)


@pytest.mark.parametrize("traces", [False, slow(True)])
def test_global_clipnorm_takes_the_norm_of_all_ranks_shards(traces):
    traces = traces and FRAMEWORK == "tensorflow"
    check(lambda wrap: wrap(clipping()), traces=traces)
    if IS_KERAS_3:
        check(lambda wrap: wrap(clipping(gradient_accumulation_steps=2)), traces=traces)
    else:
        legacy = keras.optimizers.legacy.SGD
        check(lambda wrap: wrap(legacy(0.1, global_clipnorm=2.0)), traces=traces)


@pytest.mark.parametrize("is_outside", [False, slow(True)])
@pytest.mark.parametrize("traces", [False, slow(True)])
def test_all_ranks_skip_a_step_in_which_one_shard_overflows(is_outside, traces):
    def make(wrap):
        if is_outside:
            return wrap(SCALER(clipping(), initial_scale=2.0))
        return SCALER(wrap(clipping()), initial_scale=2.0)

    check(make, overflows=True, traces=traces and FRAMEWORK == "tensorflow")


def with_a_local_layer(optimizer):
    """The layer's size differs by rank."""
    own = keras.layers.Dense(2 + hvd.rank())
    model = net(middle=[own, keras.layers.Lambda(lambda x: x[:, :2])])
    model.compile(hvd.PartialDistributedOptimizer(optimizer, local_layers=own), "mse")
    return model, own


def everything(model):
    variables = model.optimizer.variables
    return values_of([*model.weights, *(variables() if callable(variables) else variables)])


@first_on_pytorch
@pytest.mark.parametrize("kind", ["Adam", slow("Adafactor"), slow("legacy"), slow("scaled")])
def test_a_broadcast_and_a_sync_keep_local_variables_and_their_slots(kind):
    optimizer = {
        "Adam": lambda: adam(use_ema=True),
        "Adafactor": keras.optimizers.Adafactor,
        "legacy": adam if IS_KERAS_3 else keras.optimizers.legacy.Adam,
        "scaled": lambda: SCALER(adam()),
    }[kind]()
    model, own = with_a_local_layer(optimizer)
    fit(model, None)
    before = everything(model)
    callback = Broadcast(0, local_variables=own.weights)
    callback.set_model(model)
    for share in callback.on_train_begin, hvd.elastic.KerasState(model).sync:
        model.layers[0].bias.assign_add(np.full(5, hvd.rank(), "float32"))
        share()
        assert everything(model) == before
    hvd.check_replicas(model)


def test_a_sync_keeps_the_slots_of_local_variables_outside_the_model():
    model, optimizer = net(), hvd.DistributedOptimizer(adam())
    shards = [make_variable(np.ones(2, "float32")) for _ in range(hvd.rank())]
    for shard in shards:
        optimizer.register_local_var(shard)
    variables = [*shards, *model.trainable_variables]
    gradients = [make_tensor(np.full(one.shape, hvd.rank(), "float32")) for one in variables]
    optimizer.apply_gradients(zip(gradients, variables, strict=True))
    before = values_of(optimizer.variables)
    hvd.elastic.KerasState(model, optimizer).sync()
    assert values_of(optimizer.variables) == before


@on_tensorflow
def test_a_clipped_sparse_shard_steps_as_in_plain_keras():
    import tensorflow as tf

    def after_a_step(optimizer, is_local):
        shard = make_variable(np.ones((3, 1), "float32"))
        if is_local:
            optimizer.register_local_var(shard)
        gradient = tf.IndexedSlices(
            tf.constant([[1.0], [2.0]]), tf.constant([1, 1]), tf.shape(shard)
        )
        optimizer.apply_gradients([(gradient, shard)])
        return np.ravel(value_of(shard))

    wrapped = hvd.DistributedOptimizer(adam(global_clipnorm=99.0), scale_local_gradients=False)
    expected = after_a_step(adam(global_clipnorm=99.0), False)
    np.testing.assert_allclose(after_a_step(wrapped, True), expected, 1e-6)


def test_a_broadcast_warns_before_it_overwrites_the_optimizers_local_variable():
    model = net(hvd.rank())
    last = model.layers[-1]
    model.compile(hvd.PartialDistributedOptimizer(adam(), local_layers=last), "mse")
    callback = Broadcast(0, local_variables=last.bias)
    callback.set_model(model)
    with pytest.warns(match="overwrites .*kernel.* pass it in the callback's local_variables"):
        callback.on_train_begin()
    with pytest.raises(ValueError, match="must be a variable, not a str"):
        Broadcast(0, local_variables=["kernel"])


@on_tensorflow
def test_a_state_of_variables_keeps_the_local_ones():
    import tensorflow as tf

    import horovod.tensorflow as adapter

    variables = [tf.Variable(float(hvd.rank())) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(adam())
    optimizer.register_local_var(variables[0])
    state = adapter.elastic.TensorFlowState(variables)
    state.register_local_var(variables[1])
    state.sync()
    assert values_of(variables) == [hvd.rank(), hvd.rank(), 0]
    with pytest.warns(match="each keeps its own local variables"):
        state.on_reset()
