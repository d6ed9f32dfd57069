"""`TorchEstimator` against one process, and everything that the estimators share, on real Spark."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from estimators.support import Here, Processes, frame_of, joint_batches, regression, write_parquet
from estimators.torch_support import Noting, assert_same_weights, loss_on, one_process, sgd
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from torch import nn

from horovod.spark.common import util
from horovod.spark.common.store import Store
from horovod.spark.torch import TorchEstimator, TorchModel

STORED = Path(__file__).with_name("stored")


def estimator_for(store, model=None, **params):
    model = model or Noting()
    usual = {"feature_cols": ["x"], "label_cols": ["y"], "batch_size": 4, "verbose": 0}
    usual |= {"loss": nn.MSELoss(), "backend": None if "num_proc" in params else Here()}
    usual |= {} if "optimizer" in params else {"optimizer": sgd(model)}
    return TorchEstimator(store=store, model=model, **usual | params)


def with_data(store, data=None):
    write_parquet(store, store.get_train_data_path(), data or regression(22), [5])
    return store


def mean_error(output, label):
    return (output - label).abs().mean()


def test_two_ranks_on_uneven_partitions_train_like_one_process(spark, store, tmp_path):
    data = regression(120) | {"held": np.arange(120) % 4 == 0}
    kept = np.array([row for row in range(120) if row < 2 or 40 <= row < 95])
    df = frame_of(spark, data, 6).where("x[0] < 0.015 or x[0] between 0.395 and 0.945")
    training, held = kept[~data["held"][kept]], kept[data["held"][kept]]
    model = Noting(tmp_path)
    fitted = estimator_for(
        store, model, num_proc=2, epochs=2, batch_size=5, validation="held",
        sample_weight_col="weight", metrics=[[mean_error]],
    ).fit(df)  # fmt: skip

    steps = joint_batches(tmp_path)
    first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    assert first != second
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(training)
    expected, losses = one_process(model, data, steps, 2, is_weighted=True)
    assert_same_weights(fitted.getModel(), expected)
    assert_same_weights(model, Noting())

    last = fitted.getHistory()[1]
    mean = np.average(losses[len(first) :], weights=list(map(len, second)))
    assert (last["epoch"], last["train"]["loss"]) == (1, pytest.approx(mean))
    outputs = expected.layers(torch.from_numpy(data["x"])).detach().flatten().numpy()
    assert last["validation"] == {
        "loss": pytest.approx(loss_on(expected, data, held, True).item()),
        "all_metrics": [{"group_0_y": pytest.approx(np.abs(outputs - data["y"])[held].mean())}],
    }
    assert [group["lr"] for group in fitted.getOptimizer().param_groups] == [0.01, 0.02]
    assert [row.y__output for row in fitted.transform(df).collect()] == pytest.approx(outputs[kept])
    assert [path.name for path in (tmp_path / "the store").iterdir()] == ["runs"]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "passes"), [(2, 1), (25, 1), (41, 3)])
def test_three_ranks_with_few_rows_and_accumulation(store, tmp_path, rows, passes):
    data, model = regression(rows), Noting(tmp_path)
    options = {"backend": Processes(3), "backward_passes_per_step": passes}
    fitted = estimator_for(with_data(store, data), model, **options).fit_on_parquet()
    steps = joint_batches(tmp_path)
    assert sorted(np.concatenate(steps)) == sorted(list(range(rows)) * (3 if rows < 3 else 1))
    updates = [np.concatenate(steps[at : at + passes]) for at in range(0, len(steps), passes)]
    assert_same_weights(fitted.getModel(), one_process(model, data, updates, 3)[0])


@pytest.mark.slow
def test_classes_are_weighted_and_ignored_as_in_the_joint_batch(store):
    # The first rank's rows are all ignored or light, and the second's are mostly heavy.
    x, y = regression(7)["x"], np.array([2, 2, 0, 0, 1, 1, 0])
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0, 1.0]).double(), ignore_index=2)
    model = nn.Linear(3, 3).double()
    fitted = estimator_for(
        with_data(store, {"x": x, "y": y}), model, backend=Processes(2), loss=loss,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
    ).fit_on_parquet()  # fmt: skip
    expected = loss(model(torch.tensor(x)), torch.tensor(y))
    expected.backward()
    torch.optim.SGD(model.parameters(), 0.2).step()
    assert_same_weights(fitted.getModel(), model)
    assert fitted.getHistory()[0]["train"]["loss"] == pytest.approx(expected.item())


@pytest.mark.slow
def test_bad_data_on_one_rank_ends_the_job(store):
    data = regression(20) | {"y": [1.0] * 19 + [None]}
    with pytest.raises(ValueError, match="column 'y' has a null"):
        estimator_for(with_data(store, data), backend=Processes(2)).fit_on_parquet()


@pytest.mark.parametrize("run_id", ["../out", "/out"])
def test_a_run_stays_within_the_store(store, run_id):
    with pytest.raises(ValueError, match="must name a folder within"):
        estimator_for(with_data(store), run_id=run_id).fit_on_parquet()


def test_a_run_resumes_to_the_result_of_an_unbroken_one(store, tmp_path):
    def fit(run_id, epochs, loss=nn.functional.mse_loss):
        model = Noting()
        model.layers.insert(1, nn.Dropout(0.2))
        options = {"run_id": run_id, "epochs": epochs, "loss": loss, "random_seed": 5}
        return estimator_for(store, model, **options).fit_on_parquet()

    calls = []

    def failing(output, label):
        calls.append(None)
        if len(calls) == 15:  # In the third epoch.
            raise InterruptedError
        return nn.functional.mse_loss(output, label)

    with_data(store)
    whole = fit("whole", 4)
    with pytest.raises(InterruptedError):
        fit("broken", 4, failing)
    finished = fit("broken", 4)
    assert_same_weights(finished.getModel(), whole.getModel())
    assert finished.getHistory() == whole.getHistory()
    assert (
        json.loads(store.read(store.get_logs_path("broken") + "/history.json"))
        == whole.getHistory()
    )

    fit("longer", 2)
    longer = fit("longer", 2)
    assert_same_weights(longer.getModel(), whole.getModel())
    assert longer.getHistory() == whole.getHistory()[2:]


def test_a_checkpoint_in_horovods_form_resumes(store):
    trained = one_process(Noting(), regression(22), [range(22)], 1)[0]
    folder = Path(store.get_localized_path(store.get_run_path("old")))
    folder.mkdir(parents=True)
    state = {"model": trained.state_dict(), "optimizer": sgd(trained).state_dict()}
    torch.save(state, folder / "checkpoint")
    fitted = estimator_for(with_data(store), run_id="old", batch_size=22).fit_on_parquet()
    assert_same_weights(fitted.getModel(), one_process(trained, regression(22), [range(22)], 1)[0])


def test_a_store_that_saves_no_runs(tmp_path):
    store = with_data(Store.create(tmp_path, save_runs=False))
    assert len(estimator_for(store, epochs=2).fit_on_parquet().getHistory()) == 2
    assert not store.exists(store.get_runs_path())


@pytest.mark.parametrize("steps_last", [False, True])
def test_a_train_minibatch_fn_takes_one_step_for_each_batch(store, steps_last):
    def train(model, optimizer, match, loss_fn, inputs, labels, weights, passes, index):
        if index and not steps_last:
            optimizer.step()
        optimizer.zero_grad()
        outputs, labels = match(model(*inputs), labels)
        (loss := loss_fn(outputs, labels, weights)).backward()
        if steps_last:
            optimizer.step()
        return outputs, loss

    usual = estimator_for(with_data(store), epochs=2, random_seed=1)
    own = usual.fit_on_parquet({usual.train_minibatch_fn: train})
    assert_same_weights(own.getModel(), usual.fit_on_parquet().getModel())


def test_batch_normalization_never_gets_one_row(store):
    model = Noting()
    model.layers.insert(1, nn.BatchNorm1d(5).double())
    fitted = estimator_for(with_data(store, regression(9)), model).fit_on_parquet()
    assert fitted.getModel().layers[1].num_batches_tracked == 2


def test_an_optimizer_of_another_model(store):
    model, other = Noting().layers, Noting()
    if hasattr(torch.jit, "script"):  # Where PyTorch still has it, for its pickle is special.
        model = torch.jit.script(model)
    options = {"optimizer": torch.optim.Adam(other.parameters(), 0.1), "epochs": 10}
    history = estimator_for(with_data(store), model, **options).fit_on_parquet().getHistory()
    assert history[-1]["train"]["loss"] < history[0]["train"]["loss"] / 5


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3 + 4 + 1 + 1, 3 + 1).double()

    def forward(self, vector, matrix, count, flag):
        assert matrix.shape[1:] == (2, 2)
        joined = torch.cat([vector, matrix.flatten(1), count, flag[:, None]], 1)
        return self.layer(joined).split([3, 1], 1)


@pytest.mark.wide
def test_every_kind_of_column_in_fit_and_transform(spark, store):
    vectors = [Vectors.dense(i, 1, 2) if i % 2 else Vectors.sparse(3, {1: i}) for i in range(6)]
    rows = [(one, [[i, 1], [2, 3]], i, i > 2, i % 3, 2 * i) for i, one in enumerate(vectors)]
    names = ["a.vector", "matrix", "count", "flag", "class", "amount"]
    df = spark.createDataFrame(rows, names).selectExpr("*", "struct(struct(1)) as other")
    model = TwoHeads()
    fitted = estimator_for(
        store, model, optimizer=torch.optim.SGD(model.parameters(), 0.01), batch_size=6,
        feature_cols=names[:4], input_shapes=[[-1, 3], [-1, 2, 2], [-1, 1], [-1]],
        label_cols=names[4:], loss=[nn.CrossEntropyLoss(), nn.L1Loss()], loss_weights=[1, 0.3],
    ).fit(df)  # fmt: skip

    arrays = [np.array([row[place] for row in rows], float) for place in range(1, 6)]
    vector = np.array([one.toArray() for one in vectors])
    vector, matrix, count, flag, kind, amount = map(torch.from_numpy, [vector, *arrays])
    inputs = vector, matrix, count[:, None], flag
    scores, guess = model(*inputs)
    loss = nn.functional.cross_entropy(scores, kind.long()) + 0.3 * mean_error(guess[:, 0], amount)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert_same_weights(fitted.getModel(), model)

    result = fitted.setOutputCols(["scores", "guess"]).transform(df)
    assert result.columns == [*df.columns, "scores", "guess"]
    assert result.schema["scores"].dataType == VectorUDT()
    found, (scores, guess) = result.collect(), model(*inputs)
    assert [tuple(row[:6]) for row in found] == rows
    np.testing.assert_allclose([row.scores.toArray() for row in found], scores.detach())
    assert [row.guess for row in found] == guess.flatten().round().tolist()
    assert fitted.transform(df.limit(0)).collect() == []
    with pytest.raises(ValueError, match="already has a column 'scores'"):
        fitted.transform(result)
    with pytest.raises(Exception, match="column 'count' has a null"):
        fitted.transform(df.replace(3, None, "count")).collect()


@pytest.mark.wide
@pytest.mark.parametrize(
    ("rows", "params", "message"),
    [
        ([([1.0], 1.0, 0), (None, 1.0, 0)], {}, "column 'x' has a null"),
        ([([1.0], 1.0, 0), ([1.0, 2.0], 1.0, 0)], {}, "column 'x' is ragged"),
        ([([1.0], 1.0, None)], {"validation": "v"}, "column 'v' has a null"),
        ([([1.0], 1.0, 0)], {"validation": "v"}, "no rows for validation"),
        ([([1.0], 1.0, 0)], {"feature_cols": ["z"]}, "has no column 'z'"),
        ([], {}, "no rows for training"),
    ],
)
def test_bad_data_is_refused_before_any_rank_starts(spark, store, rows, params, message):
    df = spark.createDataFrame(rows, "x array<double>, y double, v int")
    with pytest.raises(ValueError, match=message):
        estimator_for(store, num_proc=99, **params).fit(df)
    assert store.fs.find(store.get_localized_path(store.prefix_path)) == []


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"validation": 1.0}, "must be a share"),
        ({"data_module": object}, "data_module is refused"),
        ({"num_proc": 2, "backend": Here()}, "backend and num_proc"),
        ({"loss": None}, "needs the parameter loss"),
        ({"loss": nn.MSELoss}, "loss is <class"),
        ({"loss": ["mse"]}, "loss is 'mse'"),
        ({"feature_cols": ["x", "weight"]}, "an argument for each of .*VectorAssembler"),
        ({"label_cols": []}, "needs the parameter label_cols"),
        ({"epochs": 0}, "epochs is invalid"),
        ({"loss_weights": [1, 2]}, "loss_weights must have one entry for each"),
        ({"input_shapes": [[-1, 2]]}, "column 'x' has 3 values"),
        ({"loss": mean_error, "sample_weight_col": "weight"}, "takes reduction='none'"),
        ({"validation": 0.1}, "no data at .*intermediate_val_data"),
    ],
)
def test_bad_parameters(store, params, message):
    with pytest.raises(ValueError, match=message):
        estimator_for(with_data(store), **params).fit_on_parquet()


def test_a_path_for_a_store_and_text_for_a_label(store):
    with pytest.raises(ValueError, match="store is a str; pass Store"):
        estimator_for(store.prefix_path).fit_on_parquet()
    with pytest.raises(ValueError, match="label column 'y' holds text"):
        estimator_for(with_data(store, regression(9) | {"y": ["1"] * 9})).fit_on_parquet()


def test_a_run_id_of_another_model(store):
    estimator_for(with_data(store), run_id="used").fit_on_parquet()
    with pytest.raises(ValueError, match="runs/used is of another model"):
        estimator_for(store, nn.Linear(3, 1), run_id="used").fit_on_parquet()


def test_parameters_have_horovods_names_and_defaults():
    estimator = TorchEstimator(batch_size=None, reader_pool_type="process")
    assert (estimator.getBatchSize(), estimator.getReaderPoolType()) == (32, "process")
    assert estimator.setInMemoryCacheAll(True).setShufflingBufferSize(9).getInMemoryCacheAll()
    assert inspect.signature(TorchEstimator).parameters["partitions_per_process"].default == 10
    with pytest.raises(TypeError, match="TorchEstimator has no parameter 'batchsize'"):
        TorchEstimator(batchsize=1)


@pytest.mark.wide
def test_prepared_data_is_split_by_a_share_and_stays(spark, store, tmp_path):
    df = frame_of(spark, regression(400))
    for expected in (0, 1):
        with util.prepare_data(2, store, df, ["y"], ["x"], validation=0.25) as index:
            assert index == expected
    estimator_for(store, Noting(tmp_path), validation=0.25, batch_size=400).fit_on_parquet()
    (training,) = joint_batches(tmp_path)
    held = store.get_parquet_dataset(store.get_val_data_path(1)).read()["y"].to_pylist()
    assert 70 < len(held) < 130
    assert sorted([*held, *regression(400)["y"][training]]) == sorted(regression(400)["y"])


@pytest.mark.wide
def test_a_transformation_gets_vectors_and_ragged_arrays(spark, store):
    def join(frame):
        return frame.assign(
            x=[[*one, sum(other)] for one, other in zip(frame.x, frame.y, strict=True)], y=1.0
        )

    df = spark.createDataFrame([(Vectors.sparse(2, {1: 5}), [1.0] * n) for n in (1, 2)], ["x", "y"])
    fitted = estimator_for(store, transformation_fn=join).fit(df)
    data = {"x": np.array([[0, 5, 1.0], [0, 5, 2]]), "y": np.ones(2), "weight": np.ones(2)}
    assert_same_weights(fitted.getModel(), one_process(Noting(), data, [range(2)], 1)[0])


def scalars(spark):
    data = regression(60)
    return frame_of(
        spark, {"a": data["x"][:, 0], "b": data["x"][:, 1], "c": data["x"][:, 2]} | {"y": data["y"]}
    )


@pytest.mark.slow
def test_a_pipeline_is_saved_and_loaded_before_and_after_fitting(spark, store, tmp_path):
    df, estimator = (
        scalars(spark),
        estimator_for(store, loss=lambda a, b: 2 * mean_error(a, b), random_seed=0),
    )
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=list("abc"), outputCol="x"), estimator])
    fitted = pipeline.fit(df)
    pipeline.save(str(tmp_path / "pipeline"))
    fitted.save(str(tmp_path / "fitted"))

    again = Pipeline.load(str(tmp_path / "pipeline"))
    assert (again.getStages()[1].uid, again.getStages()[1].getBackend()) == (estimator.uid, None)
    again.getStages()[1].setBackend(Here())
    assert_same_weights(again.fit(df).stages[1].getModel(), fitted.stages[1].getModel())
    loaded = PipelineModel.load(str(tmp_path / "fitted"))
    assert loaded.transform(df).collect() == fitted.transform(df).collect()
    assert loaded.stages[1].getHistory() == fitted.stages[1].getHistory()


@pytest.mark.slow
def test_cross_validation_finds_the_better_parameters(spark, store, tmp_path):
    df = frame_of(spark, regression(60))
    estimator = estimator_for(store, num_proc=2, run_id="shared")
    grid = ParamGridBuilder().addGrid(estimator.epochs, [1, 12]).build()
    evaluator = RegressionEvaluator(predictionCol="y__output", labelCol="y")
    tuned = CrossValidator(
        estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2, seed=1,
        collectSubModels=True, parallelism=2,
    ).fit(df)  # fmt: skip
    assert len(tuned.bestModel.getHistory()) == 12
    assert [one.getHistory()[0]["epoch"] for fold in tuned.subModels for one in fold] == [0] * 4
    tuned.write().option("persistSubModels", "false").save(str(tmp_path / "tuned"))
    loaded = CrossValidatorModel.load(str(tmp_path / "tuned"))
    assert_same_weights(loaded.bestModel.getModel(), tuned.bestModel.getModel())


def test_a_model_in_version_1_of_the_stored_form_opens(spark, tmp_path):
    model = TorchModel.load(str(STORED / "version-1"))
    df = spark.createDataFrame([([1.0, 10.0],)], ["x"])
    assert model.transform(df).first().y__output == 2 * 1 + 3 * 10 + 0.5
    with pytest.raises(TypeError, match="not a TorchEstimator"):
        TorchEstimator.load(str(STORED / "version-1"))

    (metadata,) = (shutil.copytree(STORED / "version-1", tmp_path / "newer") / "metadata").iterdir()
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"horovodFormatVersion": 2}))
    with pytest.raises(ValueError, match="has version 2 of the stored form"):
        TorchModel.load(str(tmp_path / "newer"))


@pytest.mark.slow
def test_credentials_are_not_saved_and_a_failure_keeps_the_old_stage(spark, tmp_path):
    path, store = str(tmp_path / "stage"), Store.create("s3://b", storage_options={"secret": "s"})
    estimator_for(store, epochs=7).save(path)
    with pytest.raises(TypeError, match="generator"):
        estimator_for(store, loss=(one for one in "")).write().overwrite().save(path)
    loaded = TorchEstimator.load(path)
    assert (loaded.getEpochs(), loaded.getStore()) == (7, None)


@pytest.mark.slow
def test_nan_is_a_value_and_a_null_is_not(spark):
    layer = nn.Linear(2, 1)
    layer.weight.data[:], layer.bias.data[:] = 1, 0
    df = spark.createDataFrame([([np.nan, 1.0],), ([2.25, 0.5],), ([1e9, 0.0],)], "x array<double>")

    def model_for(shape, dtype):
        labels = {"x": {"shape": (2,), "dtype": "float64"}, "y": {"shape": shape, "dtype": dtype}}
        return TorchModel(model=layer, feature_columns=["x"], label_columns=["y"], _metadata=labels)

    def outputs(*label):
        return [row.y__output for row in model_for(*label).transform(df).collect()]

    np.testing.assert_equal(outputs((), "float32"), [np.nan, 2.75, 1e9])
    np.testing.assert_equal([one[0] for one in outputs((1,), "float64")], [np.nan, 2.75, 1e9])
    assert (outputs((), "int16"), outputs((), "bool")) == ([None, 3, None], [None, True, True])
    with pytest.raises(Exception, match="column 'x' has a null"):
        model_for((), "float32").transform(df.selectExpr("array(1.0d, null) x")).collect()


@pytest.mark.slow
def test_a_model_that_no_estimator_has_made(spark):
    layer = nn.Linear(3, 2)
    model = TorchModel(model=layer, feature_columns=["a.x"], label_columns=["y"])
    data = regression(1100)
    df = frame_of(spark, data).withColumnRenamed("x", "a.x")
    found = [row.y__output.toArray() for row in model.transform(df).collect()]
    np.testing.assert_allclose(found, layer(torch.tensor(data["x"]).float()).detach(), atol=1e-5)


@pytest.mark.slow
def test_such_a_model_takes_decimals(spark):
    layer = nn.Linear(2, 1)
    layer.weight.data[:], layer.bias.data[:] = 1, 0
    model = TorchModel(model=layer, feature_columns=["x"], label_columns=["y"])
    assert model.transform(spark.sql("select array(1.25, 2.5) x")).first().y__output == 3.75
