"""A data loader's interface, and a mixin that prefetches its batches in a thread."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

_END_OF_EPOCH = object()


class BaseDataLoader:
    """An iterable of batches. A subclass defines `__len__`, and `_iterate` to yield one epoch."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__()")

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)

    def _iterate(self) -> Iterable[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define _iterate()")

    def _process_batch(self, batch: Any) -> Any:
        """A hook for trainers. It runs in the consumer's thread."""
        return batch


class _Prefetcher:
    """A thread that reads epoch after epoch into a bounded queue, until it fails or is closed."""

    def __init__(self, read_epoch: Callable[[], Iterable[Any]], capacity: int) -> None:
        self._queue: deque[Any] = deque()
        self._capacity = capacity
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self.is_closed = False
        self._thread = threading.Thread(target=self._produce, args=[read_epoch], daemon=True)
        self._thread.start()

    def _produce(self, read_epoch: Callable[[], Iterable[Any]]) -> None:
        try:
            while all(map(self._put, read_epoch())) and self._put(_END_OF_EPOCH):
                pass
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _put(self, item: object) -> bool:
        """Returns whether the consumer wants more."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_closed or len(self._queue) < self._capacity)
            if not self.is_closed:
                self._queue.append(item)
                self._changed.notify_all()
            return not self.is_closed

    def get(self) -> Any:
        """The next batch. The producer's error comes after the batches that were read before it."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self.is_closed or self._error is not None)
            if self._queue:
                self._changed.notify_all()
                return self._queue.popleft()
            if self.is_closed or self._error is None:
                return _END_OF_EPOCH
            self.is_closed = True
            raise self._error

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._queue.clear()
            self._changed.notify_all()
        self._thread.join()


# Only for the type checker: a real base class would hide the methods of a loader of another kind.
if TYPE_CHECKING:
    _Loader = BaseDataLoader
else:
    _Loader = object


class AsyncDataLoaderMixin(_Loader):
    """Listed before a `BaseDataLoader` among a class's bases, it runs `_iterate` in a thread.

    The thread reads up to `async_loader_queue_size` batches ahead, into the next epoch too; 0 means
    no thread. A loop that stops early leaves the rest of its epoch to the next loop.
    `debug_data_loader` reports each batch on stderr. Other arguments go to the loader.
    """

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        size: object = async_loader_queue_size
        if not isinstance(size, Integral):
            raise TypeError(f"async_loader_queue_size must be an int, not {size!r}")
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self._prefetcher: _Prefetcher | None = None
        super().__init__(*args, **kwargs)

    def _prefetched_epoch(self) -> Iterator[Any]:
        if self._prefetcher is None or self._prefetcher.is_closed:
            self._prefetcher = _Prefetcher(self._iterate, self.async_loader_queue_size)
        prefetcher = self._prefetcher
        while (batch := prefetcher.get()) is not _END_OF_EPOCH:
            yield batch

    def __iter__(self) -> Iterator[Any]:
        epoch = self._prefetched_epoch() if self.async_loader_queue_size > 0 else self._iterate()
        for number, batch in enumerate(epoch):
            if self.debug_data_loader:
                print(f"{type(self).__name__}: batch {number}", file=sys.stderr)
            yield self._process_batch(batch)

    def close_async_loader(self) -> None:
        """Drops the prefetched batches, and ends the thread. A later loop starts a new epoch."""
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None
