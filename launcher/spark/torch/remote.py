"""What each rank of a `TorchEstimator` runs."""

from typing import Any

import torch
from torch import Tensor

import horovod.torch as hvd
from horovod.spark.common.reader import Reader
from horovod.spark.common.run import Run
from horovod.spark.torch.objective import Objective, for_each_label, optimizer_for
from horovod.spark.torch.tensors import batches, float_dtype, numpy_dtypes


def choose_device(run: Run) -> torch.device:
    has_gpu = hvd.allgather_object(run.use_gpu and torch.cuda.is_available(), "estimator.device")
    if not any(has_gpu):
        return torch.device("cpu")
    if not all(has_gpu):
        raise RuntimeError(
            f"rank {has_gpu.index(True)} has a GPU and rank {has_gpu.index(False)} has none; give "
            "every task one, or pass use_gpu=False"
        )
    torch.cuda.set_device(run.gpu_index())
    return torch.device("cuda", run.gpu_index())


def least_rows(model: torch.nn.Module) -> int:
    """Batch normalization cannot train on one row."""
    return 1 + any(
        isinstance(one, torch.nn.modules.batchnorm._BatchNorm) for one in model.modules()
    )


def weigh_gradient(loss: Tensor, weight: float) -> Tensor:
    if weight != 1 and loss.requires_grad:
        loss.register_hook(lambda gradient: gradient * weight)
    return loss


def _number(value: Any) -> Any:
    """A value on a GPU stays there, so that the host need not wait for it."""
    if not isinstance(value, Tensor):
        return float(value)
    return value.item() if value.is_cpu else value.detach().double()


class _Means:
    """The loss and the metrics over all ranks' rows."""

    def __init__(self, params: Any) -> None:
        self._labels = params.label_cols
        self._groups = [for_each_label("metrics", one, self._labels) for one in params.metrics]
        self._sums: list[Any] = [0.0] * (1 + len(self._groups) * len(self._labels))
        self._rows = 0

    def add(self, loss: Tensor, outputs: list[Any], labels: list[Any], rows: int) -> None:
        self._rows += rows
        values = [loss]
        for group in self._groups:
            with torch.no_grad():
                values += [metric(outputs[at], labels[at]) for at, metric in enumerate(group)]
        for at, value in enumerate(values):
            self._sums[at] += rows * _number(value)

    def result(self) -> dict[str, Any]:
        own = torch.tensor([self._rows, *map(float, self._sums)], dtype=torch.float64)
        totals = hvd.allreduce(own, name="metrics", op=hvd.Sum)
        means = iter((totals[1:] / totals[0]).tolist())
        return {
            "loss": next(means),
            "all_metrics": [
                {f"group_{group}_{label}": next(means) for label in self._labels}
                for group in range(len(self._groups))
            ],
        }


class _Loop:
    def __init__(self, run: Run, optimizer: Any, device: torch.device) -> None:
        self._params, self._model, self._optimizer = run.params, run.params.model, optimizer
        self._device = device
        self._objective = Objective(run.params, run.columns, hvd=hvd, torch=torch)
        for loss in self._objective.losses:
            if isinstance(loss, torch.nn.Module):
                loss.to(device)
        self._has_gradients = False  # A train_minibatch_fn has left some for the epoch's end.

    def train(self, reader: Reader, epoch: int) -> dict[str, Any]:
        self._model.train()
        means, first = _Means(self._params), epoch * reader.steps
        train_batch = self._call_users if self._params.train_minibatch_fn else self._train_batch
        for index, batch in enumerate(self._batches(reader, epoch)):
            inputs, labels, weights = self._objective.split(batch)
            means.add(*train_batch(reader, first, index, inputs, labels, weights), len(labels[0]))
        if self._has_gradients:
            self._optimizer.step()
            self._has_gradients = False
        return means.result()

    def _train_batch(
        self, reader: Reader, first: int, index: int, inputs: Any, labels: Any, weights: Any
    ) -> tuple[Tensor, list[Any], list[Any]]:
        passes = self._params.backward_passes_per_step
        together = range(first, first + reader.steps)[index - index % passes :][:passes]
        if first + index == together[0]:
            self._optimizer.zero_grad()
        outputs, labels = self._objective.match(self._model(*inputs), labels)
        loss = self._objective(outputs, labels, weights)
        weigh_gradient(loss, reader.schedule.weight(first + index, together)).backward()
        if first + index == together[-1]:
            self._optimizer.step()
        return loss, outputs, labels

    def _call_users(
        self, reader: Reader, first: int, index: int, inputs: Any, labels: Any, weights: Any
    ) -> tuple[Tensor, list[Any], list[Any]]:
        def loss_fn(outputs: Any, labels: Any, sample_weights: Any) -> Tensor:
            self._has_gradients = True
            loss = self._objective(outputs, labels, sample_weights)
            return weigh_gradient(loss, reader.schedule.weight(first + index))

        def stepped(*_: Any) -> None:
            self._has_gradients = False

        with self._optimizer.register_step_post_hook(stepped):
            outputs, loss = self._params.train_minibatch_fn(
                self._model, self._optimizer, self._objective.match, loss_fn, inputs, labels,
                weights, self._params.backward_passes_per_step, index,
            )  # fmt: skip
        return loss, *self._objective.match(outputs, labels)

    @torch.no_grad()
    def validate(self, reader: Reader) -> dict[str, Any]:
        # Each rank has running statistics of its own, and the result has rank 0's.
        hvd.broadcast_parameters(dict(self._model.named_buffers()), 0)
        self._model.eval()
        means = _Means(self._params)
        for batch in self._batches(reader, 0):
            inputs, labels, weights = self._objective.split(batch)
            rows = len(labels[0])
            outputs, labels = self._objective.match(self._model(*inputs), labels)
            means.add(self._objective(outputs, labels, weights), outputs, labels, rows)
        return means.result()

    def _batches(self, reader: Reader, epoch: int) -> Any:
        return batches(reader.epoch(epoch), float_dtype(self._model), self._device)


def _unscaled_state(optimizer: Any) -> dict[str, Any]:
    """Divides the learning rate by the size, so that any number of ranks can resume."""
    state = optimizer.state_dict()
    groups = [group | {"lr": group["lr"] / hvd.size()} for group in state["param_groups"]]
    return {"state": state["state"], "param_groups": groups}


def _load_weights(model: torch.nn.Module, state: dict[str, Any], run: Run) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(
            f"the checkpoint in {run.store.get_run_path(run.run_id)} is of another model; give "
            f"this one a new run_id. {error}"
        ) from None


def train(run: Run) -> tuple[list[Any], bytes] | None:
    """Returns the history and the last checkpoint, on rank 0."""
    hvd.init()
    device, params = choose_device(run), run.params
    optimizer = optimizer_for(params.model, params.optimizer)
    model = params.model.to(device)
    with run.started("") as outputs:
        saved = {"optimizer": optimizer.state_dict()}
        if outputs.checkpoint.exists():
            saved = torch.load(outputs.checkpoint, "cpu", weights_only=False)
            _load_weights(model, saved["model"], run)
        optimizer.load_state_dict(saved["optimizer"])  # This also moves the state to the device.
        progress = run.progress(saved.get("progress"))
        del saved
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * hvd.size()
        hvd.DistributedOptimizer(
            optimizer,
            model.named_parameters(),
            compression=params.gradient_compression or hvd.Compression.none,
            backward_passes_per_step=params.backward_passes_per_step,
        )
        loop = _Loop(run, optimizer, device)
        dtypes = numpy_dtypes(model, run.columns, keeps_integers=False)
        training, validation = run.readers(progress, dtypes, least_rows(model))
        for epoch in progress.remaining:
            if (seed := run.framework_seed(epoch)) is not None:
                torch.manual_seed(seed)
            entry = {"epoch": epoch, "train": loop.train(training, epoch)}
            if validation:
                entry["validation"] = loop.validate(validation)
            progress.history.append(entry)
            if hvd.rank() == 0:
                state = {"model": model.state_dict(), "optimizer": _unscaled_state(optimizer)}
                torch.save(state | {"progress": progress.to_json()}, outputs.checkpoint)
                outputs.publish(progress)
                if params.verbose:
                    print(entry, flush=True)
        return (progress.history, outputs.checkpoint.read_bytes()) if hvd.rank() == 0 else None
