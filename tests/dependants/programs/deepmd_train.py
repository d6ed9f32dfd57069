"""DeePMD-kit's `dp` command, with batches in a known order: `deepmd_train.py ARGUMENTS`.

DeePMD-kit shuffles the frames anew on each rank. Here the ranks take them in turn instead, so that
their batches together are one process's batch of the same total size.
"""

import numpy as np
from deepmd.main import main
from deepmd.tf.train.trainer import DPTrainer
from deepmd.utils.data import DeepmdData

import horovod.tensorflow as hvd

get_batch, train = DeepmdData.get_batch, DPTrainer.train


def joint_batch(self, batch_size):
    return get_batch(self, batch_size * hvd.size())


def own_share(self, batch_size):
    share = slice(hvd.rank(), None, hvd.size())
    joint = joint_batch(self, batch_size)
    return {key: value[share] if np.ndim(value) == 2 else value for key, value in joint.items()}


def train_on_shares(self, *data):
    DeepmdData.get_batch = own_share
    return train(self, *data)


hvd.init()
DeepmdData._shuffle_data = lambda self, data: (data, np.arange(len(data["coord"])))
DeepmdData.get_batch = joint_batch  # For the statistics that normalize the model's inputs.
DPTrainer.train = train_on_shares
main()
