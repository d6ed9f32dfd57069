"""Arrow's columns as NumPy arrays, with the checks that name a bad column."""

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

_PACKED = b"horovod.packed"  # In a field's metadata: the shape and dtype of each row's bytes.
# Spark's VectorUDT. A dense vector has the type 1, and only `values`.
VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


class Column(NamedTuple):
    """What each row of a column holds. Strings and bytes have the dtype "object"."""

    shape: Shape
    dtype: str

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def rows_in(size: int, columns: Iterable[Column]) -> int:
    """How many decoded rows fit in `size` bytes, and at least one."""
    return max(1, size // sum(column.row_bytes for column in columns))


def blank_rows(columns: Mapping[str, Column]) -> dict[str, Array]:
    """Two rows of zeros, on which a model shows what it returns."""
    return {
        name: np.full((2, *one.shape), "" if one.dtype == "object" else 0, one.dtype)
        for name, one in columns.items()
    }


def require_columns(names: Iterable[str], present: Sequence[str], where: str) -> None:
    for name in names:
        if name not in present:
            raise ValueError(f"{where} has no column {name!r}; it has {list(present)}")


def require_shape(name: str, found: Shape, expected: Shape) -> None:
    if found != expected:
        raise ValueError(
            f"column {name!r} is ragged: it has rows of shape {list(expected)} and of shape "
            f"{list(found)}; pad them to one shape"
        )


def null_error(name: str) -> ValueError:
    return ValueError(f"column {name!r} has a null; fill it in, or drop its row")


def require_values(name: str, array: Any) -> None:
    if array.null_count:
        raise null_error(name)


def is_vector(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind)) and [f.name for f in kind] == [f.name for f in VECTOR]


def _one_length(name: str, lengths: Array) -> int:
    require_shape(name, (int(lengths.max()),), (int(lengths.min()),))
    if lengths[0] == 0:
        raise ValueError(f"column {name!r} has an empty array")
    return int(lengths[0])


def _lengths(lists: Any) -> Array:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def _unnest(name: str, array: Any) -> tuple[Shape, Any]:
    """The shape of each row's nested lists, and all their elements."""
    shape: Shape = ()
    while isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        shape, array = (*shape, _one_length(name, _lengths(array))), array.flatten()
        require_values(name, array)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return shape, array.cast(pa.float64()) if pa.types.is_decimal(array.type) else array


@functools.cache
def _dtype_of(name: str, kind: Any) -> str:
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return "object"
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
        raise ValueError(
            f"column {name!r} has the type {kind}; a model takes numbers, booleans, strings, "
            "bytes, arrays of those, and vectors"
        )
    return str(np.dtype(kind.to_pandas_dtype()))


def describe(field: Any, array: Any) -> Column:
    """Checks a column that has at least one row. Sparse vectors are not expanded for it."""
    require_values(field.name, array)
    if packed := (field.metadata or {}).get(_PACKED):
        shape, dtype = json.loads(packed)
        return Column(tuple(shape), dtype)
    if is_vector(field.type):
        kinds, sizes, _, values = array.flatten()
        sizes = np.where(np.asarray(kinds), _lengths(values), np.asarray(sizes.fill_null(0)))
        return Column((_one_length(field.name, sizes),), "float64")
    shape, elements = _unnest(field.name, array)
    return Column(shape, _dtype_of(field.name, elements.type))


def _expand(vectors: Any, width: int) -> Array:
    kinds, _, indices, values = vectors.flatten()
    is_dense, numbers = np.asarray(kinds) == 1, np.asarray(values.flatten())
    if is_dense.all():
        return numbers
    dense = np.zeros((len(vectors), width))
    if is_dense.any():
        of_dense_row = np.repeat(is_dense, _lengths(values))
        dense[is_dense], numbers = numbers[of_dense_row].reshape(-1, width), numbers[~of_dense_row]
    rows = np.repeat(np.arange(len(vectors)), _lengths(indices))
    dense[rows, np.asarray(indices.flatten())] = numbers
    return dense


def decode(field: Any, array: Any) -> Array:
    """The column's rows, along the first axis. It may be a read-only view."""
    column = describe(field, array)
    values: Array
    if _PACKED in (field.metadata or {}):
        count, start = len(array) * math.prod(column.shape), array.offset * column.row_bytes
        values = np.frombuffer(array.buffers()[1], column.dtype, count, start)
    elif is_vector(field.type):
        values = _expand(array, column.shape[0])
    else:
        values = _unnest(field.name, array)[1].to_numpy(zero_copy_only=False)
    return values.reshape(len(array), *column.shape)


def to_arrow(values: Any, kind: Any = None) -> Any:
    """One array. NaN is a null in a pandas Series, and not in a NumPy array."""
    array = pa.array(values, kind)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def to_pandas(field: Any, array: Any) -> Any:
    """The column for a `transformation_fn`, which may mend nulls and ragged arrays."""
    if is_vector(field.type) or _PACKED in (field.metadata or {}):
        return list(decode(field, array).copy())
    return array.to_pandas()


def from_pandas(name: str, series: Any) -> Array:
    if isinstance(first := series.iloc[0], np.ndarray) and first.ndim > 1:  # Arrow refuses these.
        for row in series:
            require_shape(name, np.shape(row), first.shape)
        return np.stack(list(series))
    array = to_arrow(series)
    return decode(pa.field(name, array.type), array)


def packed_field(name: str, column: Column) -> Any:
    """Holds each row as its bytes, which Parquet decodes four times as fast as a list."""
    return pa.field(name, pa.binary(column.row_bytes), False, {_PACKED: json.dumps(column)})


def pack(values: Array) -> Any:
    data = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(pa.binary(values[0].nbytes), len(values), [None, data])


def batch_shape(name: str, row: Shape, wanted: Sequence[int | None] | None) -> Shape:
    """What to reshape a column's batches to. `wanted` may or may not have the batch's axis."""
    if wanted is None:
        return (-1, *row)
    sizes, width = tuple(-1 if size is None else int(size) for size in wanted), math.prod(row)
    is_one_row = len(sizes) < 2 or math.prod(sizes[1:]) != width
    shape = sizes if is_one_row and math.prod(sizes) == width and -1 not in sizes else sizes[1:]
    if len(shape) == len(row) and all(a in (-1, b) for a, b in zip(shape, row, strict=True)):
        return (-1, *row)
    try:
        return (-1, *np.empty(width, bool).reshape(shape).shape)
    except ValueError:
        raise ValueError(
            f"column {name!r} has {width} values in each row, which do not fit the shape "
            f"{list(wanted)}"
        ) from None
