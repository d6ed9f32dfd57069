"""Runs Lightning's Trainer, and saves what it leaves: `lightning_fit.py FOLDER [--joint]`.

Without `--joint` it uses the Horovod strategy on 2 ranks. With it, one process takes both ranks'
batches together.
"""

import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader

import horovod.torch as hvd

RANKS, BATCH = 2, 4
FOLDER, IS_JOINT = Path(sys.argv[1]), "--joint" in sys.argv
torch.set_default_dtype(torch.float64)
hvd.init()
DATA = torch.randn(48, 6, generator=torch.Generator().manual_seed(7))


class Model(pl.LightningModule):
    def __init__(self, make_optimizer, make_scheduler=None):
        super().__init__()
        torch.manual_seed(hvd.rank())  # The strategy must broadcast rank 0's weights.
        self.net = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
        self.makers = make_optimizer, make_scheduler

    def loss(self, batch):
        return (self.net(batch[:, :5]) - batch[:, 5:]).square().sum() / (BATCH * self.shares)

    @property
    def shares(self):
        return RANKS if IS_JOINT else 1

    def training_step(self, batch, _):
        return self.loss(batch)

    def validation_step(self, batch, _):
        # Lightning ignores `sync_dist=True` unless torch.distributed is initialized.
        self.log("loss", self.trainer.strategy.reduce(self.loss(batch)), batch_size=1)
        self.log("rows", float(len(self.trainer.strategy.all_gather(batch))), batch_size=1)

    def configure_optimizers(self):
        make_optimizer, make_scheduler = self.makers
        # The strategy multiplies the rate by the number of ranks.
        optimizer = make_optimizer(self.parameters(), 0.02 * self.shares)
        if make_scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": make_scheduler(optimizer)}


def momentum(parameters, rate):
    return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=0.01)


def each_step(optimizer):
    return {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8), "interval": "step"}


def on_plateau(optimizer):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    return {"scheduler": scheduler, "monitor": "loss"}


class OneProcess(SingleDeviceStrategy):
    # As in the Horovod strategy. Lightning then steps after every batch, on the sum so far.
    handles_gradient_accumulation = True


def trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    defaults = {"max_epochs": 3, "enable_checkpointing": False, "precision": 64} | quiet
    return pl.Trainer(strategy=OneProcess() if IS_JOINT else "horovod", **defaults | options)


def loader():
    # Lightning keeps a sampler of this class, and would otherwise add one that shuffles.
    turns = torch.utils.data.DistributedSampler(DATA, hvd.size(), hvd.rank(), shuffle=False)
    return DataLoader(DATA, BATCH * RANKS // hvd.size(), sampler=turns)


def fit(model, resume_from=None, **options):
    fitter = trainer(**options)
    fitter.fit(model, loader(), loader(), ckpt_path=resume_from)
    rates = [group["lr"] for group in fitter.optimizers[0].param_groups]
    # This loader gets Lightning's own sampler.
    scores = trainer().validate(model, DataLoader(DATA, BATCH * model.shares), verbose=False)
    return {"weights": model.state_dict(), "rates": rates, "scores": scores}


def checkpoints():
    """Also leaves a checkpoint, for the test to compare with one process's."""
    folder = FOLDER / ("joint" if IS_JOINT else "ranks")
    keep = ModelCheckpoint(folder, "best", monitor="loss", save_last=True)
    fit(Model(torch.optim.Adam, each_step), max_epochs=2, enable_checkpointing=True, callbacks=keep)
    saved = torch.load(folder / "last.ckpt")
    resumed = fit(Model(torch.optim.Adam, each_step), folder / "last.ckpt", max_epochs=4)
    state = saved["optimizer_states"][0]["state"]
    return {"saved": [saved["state_dict"], state, keep.best_model_score], "resumed": resumed}


def uneven():
    """Rank 1 runs out of batches first, and the strategy makes it join."""
    shards = DATA[:20].split(BATCH), DATA[20:32].split(BATCH)
    joint = [torch.cat([shard[i] for shard in shards if i < len(shard)]) for i in range(5)]
    batches = DataLoader(joint if IS_JOINT else shards[hvd.rank()], batch_size=None)
    model = Model(momentum)
    trainer(max_epochs=1, replace_sampler_ddp=False, limit_val_batches=0).fit(model, batches)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    return model.state_dict()


results = {
    "a scheduler for each step": fit(Model(momentum, each_step)),
    "a scheduler on a metric": fit(Model(torch.optim.AdamW, on_plateau)),
    "accumulation": fit(Model(momentum, each_step), accumulate_grad_batches=3),
    "clipping": fit(Model(momentum), gradient_clip_val=0.1),
    "clipping after a short accumulation": fit(
        Model(momentum), accumulate_grad_batches=4, gradient_clip_val=0.1
    ),
    "checkpoints": checkpoints(),
    "uneven data": uneven(),
}
torch.save(results, FOLDER / f"{'joint' if IS_JOINT else hvd.rank()}.pt")
