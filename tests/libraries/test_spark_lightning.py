"""Lightning's `TorchEstimator` against one process."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from estimators.support import (
    Here,
    Processes,
    frame_of,
    joint_batches,
    local_spark,
    regression,
    write_parquet,
)
from estimators.torch_support import Noting, assert_same_weights, loss_on, one_process, sgd

from horovod.spark.common.store import Store
from horovod.spark.lightning import TorchEstimator, TorchModel


class Regression(Noting, pl.LightningModule):
    fails_in, decay = None, 1.0

    def _loss(self, batch):
        return ((self(batch["x"]).flatten() - batch["y"]).square() * batch["weight"]).mean()

    def training_step(self, batch, batch_idx):
        if self.current_epoch == self.fails_in:
            raise InterruptedError
        return self._loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self._loss(batch))

    def configure_optimizers(self):
        optimizer = sgd(self)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: self.decay**n)]


@pytest.fixture
def store(tmp_path):
    store = Store.create(tmp_path / "store")
    write_parquet(store, store.get_train_data_path(), regression(23), [5])
    write_parquet(store, store.get_val_data_path(), regression(9, seed=1))
    return store


def estimator_for(store, model, **params):
    usual = {"feature_cols": ["x"], "label_cols": ["y"], "sample_weight_col": "weight"}
    usual |= {"batch_size": 4, "random_seed": 1, "validation": 0.1, "verbose": 0}
    usual |= {"backend": None if "num_proc" in params else Processes(1)}
    return TorchEstimator(store=store, model=model, **usual | params)


def test_two_ranks_on_spark_train_like_one_process(store, tmp_path):
    data, model = regression(32) | {"held": np.arange(32) >= 19}, Regression(tmp_path)
    with local_spark() as spark:
        df = frame_of(spark, data, 5)
        fitted = estimator_for(store, model, num_proc=2, epochs=2, validation="held").fit(df)
        fitted.save(str(tmp_path / "fitted"))
        found = TorchModel.load(str(tmp_path / "fitted")).transform(df).collect()
    steps = joint_batches(tmp_path)
    assert sorted(np.concatenate(steps[:3])) == sorted(np.concatenate(steps[3:])) == list(range(19))
    expected, _ = one_process(model, data, steps, 2, is_weighted=True)
    assert_same_weights(fitted.getModel(), expected)
    loss = loss_on(expected, data, slice(19, None), True).item()
    assert float(fitted.getHistory()["val_loss"]) == pytest.approx(loss)
    outputs = expected.layers(torch.from_numpy(data["x"])).flatten().tolist()
    assert [row.y__output for row in found] == pytest.approx(outputs)


def test_a_plain_module_trains_like_one_process(store, tmp_path):
    model = Noting(tmp_path)
    options = {"optimizer": sgd(model), "loss": torch.nn.MSELoss(), "backend": Processes(2)}
    fitted = estimator_for(store, model, **options).fit_on_parquet()
    expected, _ = one_process(model, regression(23), joint_batches(tmp_path), 2, is_weighted=True)
    assert_same_weights(fitted.getModel(), expected)


def test_a_run_resumes_to_the_result_of_an_unbroken_one(store):
    def fit(run_id, epochs, fails_in=None):
        model = Regression()
        model.fails_in, model.decay = fails_in, 0.8
        options = {"run_id": run_id, "epochs": epochs, "backend": Processes(2)}
        return estimator_for(store, model, **options).fit_on_parquet().getModel()

    whole = fit("whole", 4)
    with pytest.raises(InterruptedError):
        fit("broken", 4, fails_in=2)
    assert_same_weights(fit("broken", 4), whole)
    fit("longer", 2)
    assert_same_weights(fit("longer", 2), whole)


def test_callbacks_stop_the_run_and_choose_the_result(store):
    options = {"monitor": "val_loss", "mode": "max"}
    callbacks = [pl.callbacks.ModelCheckpoint(**options), pl.callbacks.EarlyStopping(**options)]
    two = {"backend": Processes(2)}
    worst = estimator_for(
        store, Regression(), epochs=50, callbacks=callbacks, **two
    ).fit_on_parquet()
    first = estimator_for(store, Regression(), **two).fit_on_parquet()
    assert_same_weights(worst.getModel(), first.getModel())
    assert store.read(store.get_logs_path(worst.getRunId()) + "/history.json").count(b"{") == 4


def test_a_loss_that_is_not_finite_ends_the_run_if_asked(store):
    options = {"transformation_fn": lambda frame: frame.assign(y=np.inf), "backend": Here()}
    with pytest.raises(ValueError, match="the loss is inf in step 0"):
        estimator_for(store, Regression(), terminate_on_nan=True, **options).fit_on_parquet()


def test_a_lightning_module_takes_no_loss(store):
    with pytest.raises(ValueError, match="loss cannot be given with a LightningModule"):
        estimator_for(store, Regression(), loss=torch.nn.MSELoss()).fit_on_parquet()


def test_verbose_0_leaves_out_lightnings_notices(store, capfd):
    for verbose in (0, 1):
        estimator_for(store, Regression(), verbose=verbose).fit_on_parquet()
        assert ("GPU available" in "".join(capfd.readouterr())) == verbose
