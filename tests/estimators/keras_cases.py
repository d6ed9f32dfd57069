"""The cases of test_keras_estimator.py, on the Keras that the environment chooses."""

import numpy as np
import pytest
from estimators.support import WIDTH, Here, frame_of, regression, write_parquet
from pyspark.ml.linalg import Vectors

import horovod.keras as hvd
from horovod.keras._flavour import keras
from horovod.spark.keras import KerasEstimator, KerasModel


def new_model(*middle):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(5, "tanh"), *middle, keras.layers.Dense(1, "sigmoid")]
    return keras.Sequential([keras.Input((WIDTH,)), *layers])


def sgd(rate=0.1):
    return keras.optimizers.SGD(rate, momentum=0.9)


def rate_of(model):
    return float(model.optimizer.learning_rate.numpy())


def classes(rows, seed=0):
    data = regression(rows, seed)
    return data | {"y": (data["y"] > 0).astype(float)}


def estimator_for(store, model=None, **params):
    usual = {"feature_cols": ["x"], "label_cols": ["y"], "batch_size": 4, "verbose": 0}
    usual |= {
        "loss": "mse",
        "optimizer": sgd(),
        "backend": None if "num_proc" in params else Here(),
    }
    return KerasEstimator(store=store, model=model or new_model(), **usual | params)


def with_data(store):
    write_parquet(store, store.get_train_data_path(), classes(22), [5])
    write_parquet(store, store.get_val_data_path(), classes(9, seed=1))
    return store


def assert_same_weights(first, second):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=2e-6)


def test_two_ranks_on_uneven_partitions_train_like_one_process(spark, store, tmp_path):
    data = classes(32) | {"held": np.arange(32) >= 19}
    df, model = (
        frame_of(spark, data, 5).where("x[0] > -1").union(frame_of(spark, data).limit(0)),
        new_model(),
    )
    options = {
        "loss": keras.losses.BinaryCrossentropy(),
        "metrics": ["mae", keras.metrics.AUC(name="auc")],
    }
    fitted = estimator_for(
        store, model, num_proc=2, epochs=2, shuffle=False, validation="held",
        sample_weight_col="weight", **options,
    ).fit(df)  # fmt: skip
    assert_same_weights(model, new_model())

    # Rank 0 has rows 0 to 9, and rank 1 the other nine.
    order = [0, 1, 2, 3, 10, 11, 12, 13, 4, 5, 6, 7, 14, 15, 16, 17, 8, 9, 18]
    x, y, weight = data["x"], data["y"][:, None], data["weight"]
    model.compile(sgd(0.2), **options)
    history = model.fit(
        x[order], y[order], 8, 2, 0, sample_weight=weight[order], shuffle=False,
        validation_data=(x[19:], y[19:], weight[19:]),
    ).history  # fmt: skip
    assert_same_weights(fitted.getModel(), model)
    assert fitted.getHistory() == {k: pytest.approx(v, rel=1e-5) for k, v in history.items()}
    assert rate_of(fitted.getModel()) == pytest.approx(0.1)

    fitted.save(str(tmp_path / "fitted"))
    found = KerasModel.load(str(tmp_path / "fitted")).transform(df).collect()
    expected = model.predict_on_batch(x).ravel()
    assert [row.y__output for row in found] == pytest.approx(expected, abs=1e-5)


def test_a_run_resumes_to_the_result_of_an_unbroken_one(store):
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise InterruptedError

    def fit(run_id, epochs, *callbacks):
        slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
        options = {"run_id": run_id, "epochs": epochs, "random_seed": 5, "validation": 0.1}
        options |= {"optimizer": keras.optimizers.Adam(0.05), "callbacks": [slower, *callbacks]}
        return estimator_for(store, **options).fit_on_parquet()

    with_data(store)
    whole = fit("whole", 4)
    with pytest.raises(InterruptedError):
        fit("broken", 4, Interrupt())
    finished = fit("broken", 4)
    assert_same_weights(finished.getModel(), whole.getModel())
    assert finished.getHistory()["val_loss"] == pytest.approx(whole.getHistory()["val_loss"])
    fit("longer", 2)
    assert_same_weights(fit("longer", 2).getModel(), whole.getModel())
    (checkpoint,) = store.get_checkpoints("whole", ".keras")
    assert_same_weights(keras.models.load_model(checkpoint), whole.getModel())


def test_a_seed_repeats_the_dropout(store):
    estimator = estimator_for(with_data(store), new_model(keras.layers.Dropout(0.5)), random_seed=1)
    assert_same_weights(*(estimator.fit_on_parquet().getModel() for _ in range(2)))


@pytest.mark.parametrize("is_separate", [False, True])
def test_a_trained_optimizer_keeps_its_state(store, is_separate):
    options = {"shuffle": False, "epochs": 1}
    once = estimator_for(with_data(store), **options).fit_on_parquet().getModel()
    optimizer = once.optimizer if is_separate else None
    twice = estimator_for(store, once, optimizer=optimizer, **options).fit_on_parquet().getModel()
    whole = estimator_for(store, shuffle=False, epochs=2).fit_on_parquet().getModel()
    assert_same_weights(twice, whole)


def test_the_checkpoint_callback_chooses_the_result(store):
    def fit(epochs, **params):
        options = {"epochs": epochs, "random_seed": 0, "validation": 0.1}
        return estimator_for(store, **options, **params).fit_on_parquet()

    with_data(store)
    worst = fit(4, checkpoint_callback=hvd.callbacks.BestModelCheckpoint(mode="max"))
    epoch = np.argmax(worst.getHistory()["val_loss"])
    assert epoch < 3
    assert_same_weights(worst.getModel(), fit(epoch + 1).getModel())


def test_own_layers_losses_and_schedules_need_no_custom_objects(spark, store, tmp_path):
    class Twice(keras.layers.Layer):
        def call(self, inputs):
            return 2 * inputs

    def squared(label, output):
        return (label - output) ** 2

    model = new_model(Twice(), keras.layers.BatchNormalization())
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.9)
    estimator = estimator_for(
        with_data(store), model, loss=squared, metrics=[squared], optimizer=sgd(schedule), epochs=9,
        random_seed=0,
    )  # fmt: skip
    estimator.save(str(tmp_path / "estimator"))
    loaded = KerasEstimator.load(str(tmp_path / "estimator")).setBackend(Here())
    history = loaded.fit_on_parquet().getHistory()
    assert history["squared"] == pytest.approx(history["loss"], rel=1e-5)
    assert history["loss"][-1] < history["loss"][0]


def test_several_inputs_and_outputs(spark, store):
    def build():
        keras.utils.set_random_seed(0)
        image, word = keras.Input((2, 2, 1)), keras.Input((1,), dtype="int32")
        parts = [image, keras.layers.Embedding(6, 2)(word)]
        joined = keras.layers.Concatenate()([keras.layers.Flatten()(one) for one in parts])
        outputs = [keras.layers.Dense(3, "softmax")(joined) for _ in range(2)]
        return keras.Model({"word": word, "image": image}, outputs)

    rows = [
        (Vectors.sparse(4, {i % 4: i}), i, i % 3, Vectors.sparse(3, {i % 3: 1})) for i in range(6)
    ]
    df = spark.createDataFrame(rows, ["image", "word", "class", "hot"])
    options = {"loss": ["sparse_categorical_crossentropy", "mse"], "loss_weights": [1.0, 0.3]}
    columns = {"feature_cols": ["word", "image"], "label_cols": ["class", "hot"]}
    fitted = estimator_for(store, build(), batch_size=6, **columns, **options).fit(df)

    images = np.array([row[0].toArray() for row in rows]).reshape(6, 2, 2, 1)
    inputs, model = {"image": images, "word": np.arange(6)[:, None]}, build()
    model.compile(sgd(), **options)
    model.train_on_batch(inputs, [np.arange(6) % 3, np.eye(3)[np.arange(6) % 3]])
    assert_same_weights(fitted.getModel(), model)
    found = fitted.transform(df).collect()
    for name, expected in zip(fitted.getOutputCols(), model.predict_on_batch(inputs), strict=True):
        np.testing.assert_allclose([row[name].toArray() for row in found], expected, atol=1e-5)


@pytest.mark.parametrize("is_subclass", [False, True])
def test_a_dict_of_outputs_follows_the_order_of_the_labels(store, is_subclass):
    def heads():
        return [keras.layers.Dense(1, kernel_initializer="zeros", name=name) for name in "yb"]

    class Both(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.y, self.b = heads()

        def call(self, inputs):
            return {"y": self.y(inputs), "b": self.b(inputs)}

    x = keras.Input((WIDTH,))
    model = Both() if is_subclass else keras.Model(x, {one.name: one(x) for one in heads()})
    data = regression(4) | {"b": np.full(4, 7.0)}
    write_parquet(store, store.get_train_data_path(), data)
    fitted = estimator_for(
        store, model, label_cols=["y", "b"], loss=["mse", "mae"], loss_weights=[1, 0.5],
        metrics=[["mae"], ["mse"]],
    ).fit_on_parquet()  # fmt: skip
    biases = [fitted.getModel().get_layer(name).get_weights()[1].item() for name in "yb"]
    assert biases == pytest.approx([0.1 * 2 * data["y"].mean(), 0.1 * 0.5], rel=1e-5)
    history = fitted.getHistory()
    assert history["y_mae"] + history["b_mse"] == pytest.approx([np.abs(data["y"]).mean(), 49])


def test_a_subclass_that_is_not_built_and_an_optimizer_by_name(store):
    class Small(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.layer = keras.layers.Dense(1)

        def call(self, inputs):
            return self.layer(inputs)

    options = {"optimizer": "sgd", "epochs": 20, "validation": 0.1}
    fitted = estimator_for(with_data(store), Small(), **options).fit_on_parquet()
    data = classes(9, seed=1)
    error = np.mean((fitted.getModel().predict_on_batch(data["x"]).ravel() - data["y"]) ** 2)
    assert fitted.getHistory()["val_loss"][-1] == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"model": "a name"}, "not a Keras model"),
        ({"optimizer": None}, "needs the parameter optimizer"),
        ({"feature_cols": ["x", "weight"]}, "the model has 1 inputs"),
        ({"feature_cols": ["weight"]}, "column 'weight' has 1 values"),
    ],
)
def test_bad_parameters(store, params, message):
    with pytest.raises(ValueError, match=message):
        estimator_for(with_data(store), **params).fit_on_parquet()
