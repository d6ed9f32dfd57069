"""horovod.data's base classes."""

import threading

import pytest

from harness import eventually
from horovod.data import AsyncDataLoaderMixin, BaseDataLoader

pytestmark = pytest.mark.timeout(60)


class Listed(BaseDataLoader):
    def __init__(self, batches):
        self.batches = batches
        self.readers = []  # The thread that has read each batch.

    def __len__(self):
        return len(self.batches)

    def _iterate(self):
        for batch in self.batches:
            self.readers.append(threading.current_thread())
            yield batch() if callable(batch) else batch

    def _process_batch(self, batch):
        return [batch]


class Prefetched(AsyncDataLoaderMixin, Listed):
    pass


@pytest.mark.parametrize("batches", [[], [0, None, KeyError("only data"), 3]])
@pytest.mark.parametrize("ahead", [0, 1, 64])
def test_each_epoch_has_every_batch_in_order(ahead, batches):
    loader = Prefetched(ahead, batches=batches)
    assert [list(loader) for _ in range(3)] == [[[one] for one in batches]] * 3
    assert list(Listed(batches)) == list(loader)
    loader.close_async_loader()
    assert (threading.current_thread() in loader.readers) == (ahead == 0 and bool(batches))


def test_the_thread_reads_only_so_far_ahead_and_ends_when_closed():
    loader = Prefetched(2, batches=range(100))
    assert next(iter(loader)) == [0]
    assert next(iter(loader)) == [1]
    eventually(lambda: len(loader.readers) == 5)  # Two are taken, two wait, and one is in hand.
    loader.close_async_loader()
    assert (len(loader.readers), loader.readers[0].is_alive()) == (5, False)
    assert next(iter(loader)) == [0]
    loader.close_async_loader()


def test_an_error_follows_the_batches_before_it_in_every_epoch():
    loader = Prefetched(batches=[1, 2, lambda: 1 / 0])
    for _ in range(2):
        seen = []
        with pytest.raises(ZeroDivisionError):
            seen.extend(iter(loader))
        assert seen == [[1], [2]]


def test_what_a_subclass_lacks_is_named():
    with pytest.raises(NotImplementedError, match="_iterate"):
        next(iter(BaseDataLoader()))
    with pytest.raises(TypeError, match="async_loader_queue_size"):
        Prefetched([1, 2])
