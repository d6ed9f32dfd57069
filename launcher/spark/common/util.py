"""Writes a DataFrame to a store, for the ranks to read."""

import contextlib
import functools
import json
import posixpath
import threading
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import functions
from pyspark.sql.types import BooleanType, NumericType

from horovod.spark.common import columns
from horovod.spark.common.dataset import MANIFEST, MANIFEST_VERSION
from horovod.spark.common.frames import column_of, plain_columns
from horovod.spark.common.store import Index, Store
from horovod.spark.common.writer import Writer

__all__ = ["prepare_data"]

Validation = float | str | None

_numbering = threading.Lock()


def check_validation(validation: object) -> None:
    is_share = isinstance(validation, Real) and 0 <= float(validation) < 1
    if not (is_share or isinstance(validation, str | None)):
        raise ValueError(
            f"validation is {validation!r}; it must be a share in [0, 1), or a column's name"
        )


def clear_training_cache() -> None:
    """Horovod's cache of DataFrames does not exist here, so there is nothing to clear."""


def _is_for_validation(df: Any, validation: Validation, seed: int) -> Any:
    if not isinstance(validation, str) or not validation:
        return functions.rand(seed) < float(validation or 0)
    flag, kind = column_of(df, validation), df.schema[validation].dataType
    if not isinstance(kind, BooleanType | NumericType):
        raise ValueError(
            f"the validation column {validation!r} has the type {kind.simpleString()}; it must "
            "hold booleans or numbers"
        )
    return flag.cast("boolean")


def _write_partition(
    new_writer: Callable[[str], Writer], urls: list[str], names: list[str], batches: Iterator[Any]
) -> Iterator[Any]:
    """Reports in JSON, also an error in the data, which Spark would retry and then wrap."""
    writers = [new_writer(url) for url in urls]
    report: dict[str, Any] = {"error": None}
    try:
        for batch in batches:
            *arrays, flags = batch.columns
            if report["error"] is not None:
                continue
            try:
                columns.require_values(names[-1], flags)
                rows = pa.RecordBatch.from_arrays(arrays, names[:-1])
                parts = [rows]
                if pc.any(flags).as_py():
                    parts = [rows.filter(pc.invert(flags)), rows.filter(flags)]
                for writer, part in zip(writers, parts, strict=False):
                    writer.write(part)
            except ValueError as error:
                report["error"] = str(error)
    finally:
        for writer in writers:
            writer.close()
    report["files"] = [writer.files for writer in writers]
    report["shapes"] = [(name, c.shape) for one in writers for name, c in one.columns.items()]
    yield pa.RecordBatch.from_pydict({"report": [json.dumps(report)]})


def _write_manifest(store: Store, url: str, files: list[str]) -> None:
    manifest = json.dumps({"version": MANIFEST_VERSION, "files": files})
    store.write_text(posixpath.join(url, MANIFEST), manifest)


def data_paths(store: Store, index: Index) -> list[str]:
    return [store.get_train_data_path(index), store.get_val_data_path(index)]


def write_data(
    df: Any,
    store: Store,
    index: Index,
    names: Sequence[str],
    validation: Validation,
    partitions: int,
    seed: int = 0,
    keeps_sparse: bool = False,
    is_raw: bool = False,
) -> None:
    """Splits and writes the rows in one pass, so each lands in one set whatever `df` computes."""
    check_validation(validation)
    urls = data_paths(store, index)[: 2 if validation else 1]
    chosen = [*plain_columns(df, names), _is_for_validation(df, validation, seed)]
    rows = df.select([one.alias(f"_{place}") for place, one in enumerate(chosen)])
    new_writer = functools.partial(Writer, store, keeps_sparse=keeps_sparse, is_raw=is_raw)
    write = functools.partial(_write_partition, new_writer, urls, [*names, str(validation)])
    results = rows.coalesce(partitions).mapInArrow(write, "report string").collect()
    reports = [json.loads(row.report) for row in results]

    shapes: dict[str, columns.Shape] = {}
    for report in reports:
        if report["error"] is not None:
            raise ValueError(report["error"])
        for name, shape in report["shapes"]:
            columns.require_shape(name, tuple(shape), shapes.setdefault(name, tuple(shape)))
    for place, url in enumerate(urls):
        files = [file for report in reports for file in report["files"][place]]
        if not files:
            purpose = ("training", "validation")[place]
            raise ValueError(f"the DataFrame has no rows for {purpose}, with {validation=}")
        _write_manifest(store, url, files)


def remove_data(store: Store, index: Index) -> None:
    # A store of the user's own may give every index the same path, which is then not ours.
    for url in set(data_paths(store, index)) - set(data_paths(store, None)):
        if store.exists(url):
            store.fs.rm(store.get_localized_path(url), recursive=True)


def newest_index(store: Store) -> int | None:
    """The highest number that `prepare_data` has given out in this store."""
    folder, name = posixpath.split(store.get_localized_path(store.get_train_data_path()))
    try:
        paths = store.fs.ls(folder, detail=False)
    except FileNotFoundError:
        return None
    parts = [posixpath.basename(path.rstrip("/")).rpartition(".") for path in paths]
    return max(
        (int(end) for stem, _, end in parts if stem == name and end.isdecimal()), default=None
    )


@contextlib.contextmanager
def prepare_data(
    num_processes: int,
    store: Store,
    df: Any,
    label_columns: Sequence[str],
    feature_columns: Sequence[str] | None,
    validation: Validation = None,
    sample_weight_col: str | None = None,
    compress_sparse: bool = False,
    partitions_per_process: int = 10,
    verbose: int = 0,
) -> Iterator[int]:
    """A context manager that writes `df` to the store for good, and gives its `dataset_idx`."""
    if num_processes < 1 or partitions_per_process < 1:
        raise ValueError(f"{num_processes=} and {partitions_per_process=}; both must be at least 1")
    if not label_columns:
        raise ValueError("label_columns must name at least one column")
    if feature_columns is None:
        feature_columns = [name for name in df.columns if name != validation]
    names = [*feature_columns, *label_columns, *filter(None, [sample_weight_col])]
    with _numbering:
        index = 0 if (newest := newest_index(store)) is None else newest + 1
        # This takes the number, and keeps anyone from reading half of the data.
        _write_manifest(store, store.get_train_data_path(index), [])
    try:
        partitions = num_processes * partitions_per_process
        names = list(dict.fromkeys(names))
        write_data(df, store, index, names, validation, partitions, keeps_sparse=compress_sparse)
    except BaseException:
        remove_data(store, index)
        raise
    if verbose:
        print(f"The training data is in {store.get_train_data_path(index)}")
    yield index
