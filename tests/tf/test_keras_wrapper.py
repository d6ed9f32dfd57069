"""The wrapper's class: optimizers that are remade from it, subclasses, and Horovod's names."""

import operator
import tempfile

import numpy as np
import pytest
from keras_support import (
    adam,
    assert_like,
    first_on_pytorch,
    fit,
    fit_alone,
    net,
    on_tensorflow,
    on_two_ranks_of_each,
    shared_folder,
)

import horovod.keras as hvd
from harness import slow
from horovod import _keras
from horovod.keras._flavour import FRAMEWORK, IS_KERAS_3, keras, value_of

pytestmark = on_two_ranks_of_each
SGD = keras.optimizers.SGD


def variable(value=0.0):
    return keras.Variable(value) if IS_KERAS_3 else keras.backend.variable(value)


def tensor(value):
    return keras.ops.convert_to_tensor(value) if IS_KERAS_3 else keras.backend.constant(value)


def after_a_step(optimizer, x=None):
    x = variable() if x is None else x
    optimizer.apply_gradients([(tensor(1.0 + hvd.rank()), x)])
    return float(value_of(x))


REMAKERS = {
    "its __class__": lambda o: o.__class__.from_config(o.get_config()),
    "its type": lambda o: type(o)(learning_rate=1.0),
    "a subclass": lambda o: type("Mine", (type(o),), {})(learning_rate=1.0),
    "custom_objects": lambda o: keras.optimizers.deserialize(
        keras.optimizers.serialize(o), {"SGD": o.__class__}
    ),
}


@pytest.mark.parametrize("way", REMAKERS)
def test_a_remade_optimizer_has_the_same_options_and_its_own_passes(way):
    wrapped = hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum, backward_passes_per_step=2)
    remade, x = REMAKERS[way](wrapped), variable()
    assert isinstance(remade, type(wrapped))
    assert [after_a_step(one, x) for one in (wrapped, remade, remade)] == [0, 0, -6]


def test_a_subclass_of_the_wrappers_class_is_not_dropped_by_wrapping_it():
    with pytest.raises(TypeError, match="Mine derives from a distributed optimizer's class"):
        hvd.DistributedOptimizer(REMAKERS["a subclass"](hvd.DistributedOptimizer(SGD())))


def test_a_registered_optimizer_is_saved_by_its_name():
    @keras.utils.register_keras_serializable("tests")
    class Registered(SGD):
        pass

    saved = keras.optimizers.serialize(hvd.DistributedOptimizer(Registered(1.0)))
    assert saved["registered_name"] == "tests>Registered"
    assert type(keras.optimizers.deserialize(saved)) is Registered


@pytest.mark.only_on(wide=["tf-keras"])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "legacy.Adam"])
@pytest.mark.parametrize("file", ["model.h5", slow("model.keras"), slow("saved_model")])
def test_keras_2_loads_the_plain_optimizer_from_each_format(name, file):
    kind, model = operator.attrgetter(name)(keras.optimizers), net()
    model.compile(hvd.DistributedOptimizer(kind()), "mse")
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/{file}")
        assert type(keras.models.load_model(f"{folder}/{file}").optimizer) is kind


def test_a_subclass_clips_the_reduced_gradients():
    class Clipping(SGD):
        def apply_gradients(self, grads_and_vars):
            [(gradient, x)] = grads_and_vars
            if gradient > 1.75:  # In a function, AutoGraph must rewrite this.
                gradient = gradient * 0
            return super().apply_gradients([(gradient, x)])

    assert after_a_step(hvd.DistributedOptimizer(Clipping(1.0))) == -1.5
    if FRAMEWORK == "tensorflow":
        import tensorflow as tf

        optimizer, x = hvd.DistributedOptimizer(Clipping(1.0)), variable()
        tf.function(lambda g: optimizer.apply_gradients([(g, x)]))(tensor(1.0 + hvd.rank()))
        assert value_of(x) == -1.5


@pytest.mark.parametrize("passes", [1, slow(2)])
@on_tensorflow
def test_a_subclass_that_hands_the_gradients_to_inner_optimizers(passes):
    class ByLayer(SGD):
        def __init__(self):
            super().__init__()
            self.inner = [adam(), SGD(0.1, momentum=0.5)]

        def apply_gradients(self, grads_and_vars):
            pairs = list(grads_and_vars)
            for optimizer, part in zip(self.inner, (pairs[:2], pairs[2:]), strict=True):
                optimizer.apply_gradients(part)

    model = net()
    options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    fit(model, hvd.DistributedOptimizer(ByLayer(), **options))
    assert_like(model, lambda: fit_alone(net(), ByLayer(), passes=passes))


@on_tensorflow
@pytest.mark.parametrize("name", ["compute_gradients", "_compute_gradients"])
def test_horovods_methods_for_gradients(name):
    kinds = [SGD] if IS_KERAS_3 else [SGD, keras.optimizers.legacy.SGD]
    flags = {} if IS_KERAS_3 else {"experimental_aggregate_gradients": False}
    for kind in kinds:
        optimizer = hvd.DistributedOptimizer(kind(1.0), op=hvd.Sum, backward_passes_per_step=2)
        assert "horovod._keras" in str(optimizer)
        x, seen = variable(), []
        for _ in range(3):
            pairs = getattr(optimizer, name)(lambda: x * (1.0 + hvd.rank()), var_list=[x])
            optimizer.apply_gradients(pairs, **flags)
            seen.append((float(value_of(x)), int(optimizer._agg_helper.counter)))
        assert seen == [(0, 1), (-6, 0), (-6, 1)]


@first_on_pytorch
def test_horovods_inner_module():
    def wrap(optimizer):
        arguments = None, "", "", hvd.Compression.none, False, 1.0, hvd.Average
        return _keras.create_distributed_optimizer(keras, optimizer, *arguments)

    model = net()
    fit(model, wrap(adam()))
    with shared_folder() as folder:
        if hvd.rank() == 0:
            model.save(f"{folder}/model.keras")
        assert np.asarray(_keras.allgather(keras.backend, [hvd.rank()], None)).tolist() == [0, 1]
        loaded = _keras.load_model(
            keras,
            lambda kind: lambda **config: wrap(kind(**config)),
            f"{folder}/model.keras",
            [],
            {},
        )
    fit(loaded, None)
    assert_like(loaded, lambda: fit_alone(net(), adam(), epochs=2))
