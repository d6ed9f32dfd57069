"""What each rank of Lightning's `TorchEstimator` runs: `Trainer`, with DDP on our back end.

Lightning comes as two packages, so the classes are made for the one that the model uses.
"""

import importlib
import io
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import horovod.torch as hvd
from horovod.spark.common.reader import Reader
from horovod.spark.common.run import Outputs, Progress, Run
from horovod.spark.lightning.plain_module import as_lightning_module
from horovod.spark.torch.remote import choose_device, least_rows, weigh_gradient
from horovod.spark.torch.tensors import Batch, batches, float_dtype, numpy_dtypes

_PROGRESS_KEY, _SIZE_KEY = "horovod_progress", "horovod_size"


class _Loader:
    """Not a dataclass, which Lightning 1 would take for a collection of loaders."""

    def __init__(self, reader: Reader, floats: torch.dtype, epoch: Callable[[], int]) -> None:
        self.reader, self.floats, self.epoch = reader, floats, epoch

    def __len__(self) -> int:
        return self.reader.steps

    def __iter__(self) -> Iterator[Batch]:
        yield from batches(self.reader.epoch(self.epoch()), self.floats)


def _strategy(lightning: Any) -> Any:
    """Lightning takes each rank for a node with one device."""
    environments = importlib.import_module(f"{lightning.__name__}.plugins.environments")

    class Ranks(environments.LightningEnvironment):  # type: ignore[name-defined]
        creates_processes_externally = True
        global_rank = node_rank = staticmethod(hvd.rank)
        world_size = staticmethod(hvd.size)

        def local_rank(self) -> int:
            return 0

    class Strategy(lightning.strategies.DDPStrategy):
        def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
            # Lightning averages the ranks' counts of rows, which as integers would be truncated.
            if reduce_op == "mean" and torch.is_tensor(tensor) and not tensor.is_floating_point():
                tensor = tensor.double()
            return super().reduce(tensor, group, reduce_op)

    return Strategy(
        cluster_environment=Ranks(), process_group_backend="horovod", find_unused_parameters=True
    )


def _log_over_all_ranks(module: Any) -> None:
    """Ranks must agree on an epoch's metrics, which decide the checkpoint, rate and end."""
    log = module.log

    def synced(*args: Any, **kwargs: Any) -> Any:
        is_of_epoch = kwargs.get("on_epoch") or not module.trainer.training
        if is_of_epoch and not kwargs.get("rank_zero_only"):
            kwargs["sync_dist"] = True
        return log(*args, **kwargs)

    module.log = synced


def _scale_rates(trainer: Any, factor: float) -> None:
    for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
        for key in group.keys() & {"lr", "initial_lr", "max_lr", "min_lr"}:
            group[key] = group[key] * factor
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    for scheduler in schedulers:
        schedulers += getattr(scheduler, "_schedulers", ())
        for name in vars(scheduler).keys() & {"base_lrs", "max_lrs", "_last_lr"}:
            setattr(scheduler, name, [rate * factor for rate in getattr(scheduler, name)])


def _callback(
    lightning: Any, run: Run, outputs: Outputs, progress: Progress, reader: Reader, saved_size: int
) -> Any:
    class Estimating(lightning.callbacks.Checkpoint):
        def on_train_start(self, trainer: Any, module: Any) -> None:
            _scale_rates(trainer, hvd.size() / saved_size)

        def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
            if (seed := run.framework_seed(trainer.current_epoch)) is not None:
                lightning.seed_everything(seed)

        def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
            self.weight = reader.schedule.weight(trainer.current_epoch * reader.steps + index)

        def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
            if run.params.terminate_on_nan and not loss.isfinite().all():
                raise ValueError(f"the loss is {loss.detach()} in step {trainer.global_step}")
            weigh_gradient(loss, self.weight)

        def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
            metrics = trainer.callback_metrics.items()
            progress.history.append({name: torch.as_tensor(one).tolist() for name, one in metrics})
            if trainer.should_stop:
                progress.epochs = len(progress.history)
            trainer.save_checkpoint(outputs.checkpoint)
            outputs.publish(progress)

        def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
            checkpoint.update({_PROGRESS_KEY: progress.to_json(), _SIZE_KEY: hvd.size()})

    return Estimating()


def train(run: Run, package: str) -> bytes | None:
    """Returns the last metrics and the model's state, on rank 0."""
    hvd.init()
    lightning = importlib.import_module(package)
    device, params = choose_device(run), run.params
    if not params.verbose:
        for name in (package, "lightning.fabric", "lightning_fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
    is_plain = not isinstance(params.model, lightning.LightningModule)
    module = as_lightning_module(lightning, run) if is_plain else params.model
    _log_over_all_ranks(module)
    with run.started(".ckpt") as outputs:
        resumes = outputs.checkpoint.exists()
        saved = torch.load(outputs.checkpoint, "cpu", weights_only=False) if resumes else {}
        progress, saved_size = run.progress(saved.get(_PROGRESS_KEY)), saved.get(_SIZE_KEY, 1)
        del saved
        dtypes = numpy_dtypes(module, run.columns, keeps_integers=not is_plain)
        training, validation = run.readers(progress, dtypes, least_rows(module))

        arguments = {
            "accelerator": device.type,
            "devices": 1 if device.index is None else [device.index],
            "num_nodes": hvd.size(),
            "strategy": _strategy(lightning),
            "max_epochs": progress.remaining.stop,
            "accumulate_grad_batches": params.backward_passes_per_step,
            "default_root_dir": str(outputs.logs),
            "logger": True if params.logger is None else params.logger,
            "log_every_n_steps": params.log_every_n_steps,
            "profiler": params.profiler,
            "num_sanity_val_steps": 0,
            "enable_progress_bar": False,
            "enable_model_summary": params.verbose > 0,
        } | (params.trainer_args or {})
        callbacks = [*params.callbacks, *arguments.pop("callbacks", ())]
        savers = [one for one in callbacks if isinstance(one, lightning.callbacks.ModelCheckpoint)]
        for saver in savers:
            saver.dirpath = str(outputs.folder)
        callbacks.append(_callback(lightning, run, outputs, progress, training, saved_size))

        dist.init_process_group("horovod")
        try:
            trainer = lightning.Trainer(callbacks=callbacks, **arguments)
            floats = float_dtype(module)
            trainer.fit(
                module,
                _Loader(training, floats, lambda: int(trainer.current_epoch)),
                validation and _Loader(validation, floats, lambda: 0),
                ckpt_path=str(outputs.checkpoint) if resumes else None,
            )
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
        if hvd.rank() != 0:
            return None
        outputs.publish(progress)
        if savers and savers[0].best_model_path:
            best = torch.load(savers[0].best_model_path, "cpu", weights_only=False)
            module.load_state_dict(best["state_dict"])
        torch.save((dict(trainer.logged_metrics), params.model.state_dict()), file := io.BytesIO())
        return file.getvalue()
