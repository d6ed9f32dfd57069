"""Lightning's `TorchEstimator` and `TorchModel`."""

import dataclasses
import importlib.util
import io
from typing import Any

import torch

from horovod.spark.common.backend import Backend
from horovod.spark.common.params import BOOL, INT, NAME, Option, petastorm
from horovod.spark.common.run import Run
from horovod.spark.lightning import remote
from horovod.spark.torch import estimator as plain

MIN_PL_VERSION = "1.7.0"  # Horovod's examples import this.

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")  # Each refuses the other's classes.


def _package_of(value: Any) -> str | None:
    modules = [f"{kind.__module__}." for kind in type(value).__mro__]
    return next((name for name in _PACKAGES for one in modules if one.startswith(f"{name}.")), None)


class TorchEstimator(plain.TorchEstimator):
    """Fits a `LightningModule`, or a plain module with its optimizer and loss, with `Trainer`."""

    _UNUSED = ("gradient_compression", "metrics", "train_minibatch_fn")

    sample_weight_col = Option(
        "multiplies a plain module's loss; a LightningModule finds it in its batch", None, NAME
    )
    trainer_args = Option("arguments for Trainer, which override the estimator's")
    logger = Option("Trainer's logger; by default, Lightning's own, in the run's folder of logs")
    log_every_n_steps = Option("as for Trainer", 50, INT)
    profiler = Option("as for Trainer")
    terminate_on_nan = Option("whether a loss that is not finite is an error", False, BOOL)
    num_gpus = Option("each rank's GPUs: 0 or 1; by default, 1 if it has any", None, INT, "NumGPUs")

    debug_data_loader = petastorm(False)
    loader_num_epochs = petastorm()
    train_async_data_loader_queue_size = petastorm()
    val_async_data_loader_queue_size = petastorm()

    def _package(self) -> str:
        given = [self.getModel(), *self.getCallbacks(), self.getLogger()]
        installed = (one for one in _PACKAGES if importlib.util.find_spec(one.partition(".")[0]))
        if package := next(filter(None, map(_package_of, given)), None) or next(installed, None):
            return package
        raise ModuleNotFoundError(
            "horovod.spark.lightning needs Lightning; run `pip install lightning`", name="lightning"
        )

    def _check_params(self) -> None:
        self._package()
        if self.getNumGPUs() not in (None, 0, 1):
            raise ValueError("num_gpus must be 0 or 1; for more GPUs, start more ranks")
        if _package_of(self.getModel()) is None:
            super()._check_params()
            return
        for name in ("optimizer", "loss", "loss_constructors", "loss_weights"):
            if self.getOrDefault(name) is not None:
                raise ValueError(
                    f"{name} cannot be given with a LightningModule, which has its own "
                    "configure_optimizers and training_step"
                )

    def _train(self, backend: Backend, run: Run) -> dict[str, Any]:
        run.use_gpu &= self.getNumGPUs() != 0
        saved = backend.run(remote.train, args=(run, self._package()), env={})[0]
        history, state = torch.load(io.BytesIO(saved), "cpu", weights_only=False)
        model = dataclasses.replace(run).params.model
        model.load_state_dict(state)
        return self._results(model, history)

    def get_model_class(self) -> Any:
        return TorchModel


class TorchModel(plain.TorchModel):
    """A transformer with a trained module. `getHistory()` has the last value of each metric."""

    def _keeps_integers(self) -> bool:
        if hasattr(self, "get_prediction_fn"):
            raise NotImplementedError(
                "get_prediction_fn works on one row, and transform on batches; put its work in the "
                "model's forward()"
            )
        return _package_of(self.getModel()) is not None
