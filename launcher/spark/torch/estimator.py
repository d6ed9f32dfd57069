"""`TorchEstimator` and `TorchModel`."""

import dataclasses
import functools
import inspect
import io
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from horovod.spark.common.backend import Backend
from horovod.spark.common.estimator import HorovodEstimator, HorovodModel
from horovod.spark.common.params import Option, Options
from horovod.spark.common.prediction import Predict
from horovod.spark.common.run import Run
from horovod.spark.torch import pickling, remote
from horovod.spark.torch.objective import optimizer_for
from horovod.spark.torch.tensors import as_list, load_predictor


def _check_inputs(model: torch.nn.Module, features: list[str]) -> None:
    if isinstance(model, torch.jit.ScriptModule):  # It has no signature.
        return
    try:
        inspect.signature(model.forward).bind(*features)
    except TypeError as error:
        raise ValueError(
            f"the model's forward() gets an argument for each of {features}: {error}; Spark's "
            "VectorAssembler joins columns into one"
        ) from None


class _TorchParams(Options):
    input_shapes = Option("the shape of each feature's batch, such as [-1, 1, 28, 28]")
    loss_constructors = Option("functions that make the losses on each rank, in place of loss")

    def _dumps(self, value: Any) -> bytes:
        return pickling.dumps(value)


class TorchEstimator(_TorchParams, HorovodEstimator):
    """Fits a `torch.nn.Module` to a DataFrame. `explainParams()` lists the parameters."""

    _RUN_PREFIX = "pytorch"
    _UNUSED: ClassVar[tuple[str, ...]] = ("callbacks",)

    train_minibatch_fn = Option("trains on one batch, in place of the usual step")

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self._check_losses()

    def _check_losses(self) -> None:
        if self.getLoss() is not None and self.getLossConstructors() is not None:
            raise ValueError("loss and loss_constructors were both given; give only one")

    def _check_params(self) -> None:
        self._check_losses()
        if not isinstance(self.getModel(), torch.nn.Module):
            raise ValueError(f"model is a {type(self.getModel()).__name__}, not a torch.nn.Module")
        if not isinstance(self.getOptimizer(), torch.optim.Optimizer):
            raise ValueError("TorchEstimator needs the parameter optimizer, a torch Optimizer")
        if self.getLoss() is None and not self.getLossConstructors():
            raise ValueError("TorchEstimator needs the parameter loss, or loss_constructors")
        for loss in [] if self.getLoss() is None else as_list(self.getLoss()):
            if inspect.isclass(loss) or not callable(loss):
                raise ValueError(f"loss is {loss!r}; pass a function, or such as nn.MSELoss()")
        if self.getTrainMinibatchFn() is None:
            _check_inputs(self.getModel(), self.getFeatureCols())

    def _train(self, backend: Backend, run: Run) -> dict[str, Any]:
        history, checkpoint = backend.run(remote.train, args=(run,), env={})[0]
        saved = torch.load(io.BytesIO(checkpoint), "cpu", weights_only=False)
        params = dataclasses.replace(run).params  # A backend may have trained run.params itself.
        optimizer = optimizer_for(params.model, params.optimizer)
        params.model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        return self._results(params.model, history) | {"optimizer": optimizer}

    def _results(self, model: torch.nn.Module, history: Any) -> dict[str, Any]:
        shared = {k: self.getOrDefault(k) for k in ("input_shapes", "loss", "loss_constructors")}
        return shared | {"model": model.eval(), "history": history}

    def get_model_class(self) -> Any:
        return TorchModel


class TorchModel(_TorchParams, HorovodModel):
    """A transformer with a trained PyTorch model. `getHistory()` has a dict for each epoch."""

    optimizer = Option("the optimizer, with its state after training")
    loss = Option("the loss of training")

    def _keeps_integers(self) -> bool:
        return False

    def _loader(self) -> Callable[[], Predict]:
        return functools.partial(
            load_predictor, self._dumps(self.getModel()), self.getFeatureColumns(),
            self.getInputShapes(), self._keeps_integers(),
        )  # fmt: skip
