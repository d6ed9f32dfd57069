"""A sampler that repartitions the rest of an epoch when the workers change."""

import random
from collections.abc import Iterator, Mapping, Sized
from itertools import cycle, islice

import torch
from horovod.common.job import place


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Gives each sample of an epoch to exactly one rank, even when the workers change.

    All ranks share one order of the samples, and each takes every `size()`-th sample. So one number
    records the epoch's progress, and no record is lost when a rank dies. To give all ranks equally
    many samples, the order ends with `padding` repeats, fewer than there are ranks.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        # A state has been loaded, and training has not yet resumed from it.
        self._is_resuming = False
        self._order: tuple[object, list[int]] = None, []
        self.reset()

    def _ordered(self) -> list[int]:
        key = self.shuffle and self.seed + self.epoch, self.shuffle, len(self.dataset)
        if self._order[0] != key:
            self._order = key, list(range(len(self.dataset)))
            if self.shuffle:
                random.Random(self.seed + self.epoch).shuffle(self._order[1])
        return self._order[1]

    def reset(self) -> None:
        """Partitions the samples that have not been recorded among the ranks."""
        self.rank, self.num_replicas = place()[:2]
        self.remaining_indices = self._ordered()[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas
        self.padding = self.total_size - len(self.remaining_indices)
        padded = islice(cycle(self.remaining_indices), self.total_size)
        self.indices = list(padded)[self.rank :: self.num_replicas]

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch, or resumes it if it is the one that a reset has just restored."""
        if not (self._is_resuming and epoch == self.epoch):
            self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Records that every rank has trained on its next `batch_size` samples."""
        done = self.processed_num + batch_size * self.num_replicas
        self.processed_num, self._is_resuming = min(done, len(self.dataset)), False

    def get_indices(self, batch_idx: int, batch_size: int) -> list[int]:
        """This rank's sample indices for that batch of the current iteration."""
        return self.indices[batch_idx * batch_size : (batch_idx + 1) * batch_size]

    @property
    def processed_indices(self) -> set[int]:
        """The samples of this epoch that any rank has recorded."""
        return set(self._ordered()[: self.processed_num])

    @processed_indices.setter
    def processed_indices(self, indices: set[int]) -> None:
        if set(indices) != set(self._ordered()[: len(indices)]):
            raise ValueError(
                "processed_indices must be the first samples of the epoch's order; use "
                "record_batch() or load_state_dict()"
            )
        self.processed_num = len(indices)

    def state_dict(self) -> dict[str, int]:
        """The epoch, and how many of its samples have been recorded."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Restores the epoch and its progress, and partitions the remaining samples."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._is_resuming = True
        self.reset()

    def __iter__(self) -> Iterator[int]:
        self._is_resuming = False
        if (self.rank, self.num_replicas) != place()[:2]:
            self.reset()
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples
