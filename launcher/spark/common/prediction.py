"""Adds a model's outputs to a DataFrame, with a pandas UDF on Arrow batches of its features.

Not with `mapInArrow`, which would send every column through Python, and in Spark 3.4 refuses
vectors and nested structs.
"""

import dataclasses
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Tuple  # noqa: UP035

import numpy as np
import pandas
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vector
from pyspark.sql import functions
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import ArrayType, UserDefinedType

from horovod.spark.common import columns
from horovod.spark.common.columns import VECTOR, Array, Column
from horovod.spark.common.frames import column_of, plain_columns

# From a batch of each feature, by name, to a batch of each output.
Predict = Callable[[dict[str, Array]], Sequence[Array]]

# A model's activations grow with its batch, and Spark's batches have 10,000 rows.
_BATCH_ROWS = 512
_BATCH_BYTES = 16 << 20


def _as_array(value: Any) -> Array:
    """A value of a collected row, with the kind of dtype that its column has in a batch."""
    if isinstance(value, bytearray):  # Spark's binary type.
        return np.asarray(bytes(value))
    array = np.asarray(value.toArray() if isinstance(value, Vector) else value)
    return array.astype(np.float64) if isinstance(next(array.flat, None), Decimal) else array


def _first_row(df: Any, names: Sequence[str]) -> dict[str, Column]:
    # dropna() would read a dot in a name as a struct's field.
    numbered = [column_of(df, name).alias(f"_{place}") for place, name in enumerate(names)]
    row = df.select(numbered).dropna().first()
    if row is None:
        raise ValueError("a model that no estimator has made needs a row, to learn the shapes")
    arrays = list(map(_as_array, row))
    return {
        name: Column(one.shape, "object" if one.dtype.kind in "US" else str(one.dtype))
        for name, one in zip(names, arrays, strict=True)
    }


def _has_null(value: Any, kind: Any) -> Any:
    is_array = isinstance(kind, ArrayType)
    if not is_array or not (kind.containsNull or isinstance(kind.elementType, ArrayType)):
        return value.isNull()
    return value.isNull() | functions.exists(value, lambda one: _has_null(one, kind.elementType))


def _arguments(df: Any, is_vector: Mapping[str, bool]) -> list[Any]:
    """The name of a column that has a null, which pandas would take for NaN; then the features."""
    nulls = [
        functions.when(_has_null(column_of(df, name), df.schema[name].dataType), name)
        for name in is_vector
    ]
    arguments = [functions.coalesce(*nulls)]
    for name, value in zip(is_vector, plain_columns(df, list(is_vector)), strict=True):
        arguments += [value[part.name] for part in VECTOR] if is_vector[name] else [value]
    return arguments


@dataclasses.dataclass
class _Task:
    load: Callable[[], Predict]
    is_vector: dict[str, bool]  # For each feature.
    outputs: int
    rows: int
    path: list[str] = dataclasses.field(default_factory=sys.path.copy)

    def run(self, batches: Iterator[Any]) -> Iterator[Any]:
        # The ranks had the driver's path too, so a model that could train can predict.
        sys.path += [folder for folder in self.path if folder not in sys.path]
        predict = None  # An empty partition loads no model.
        for nulls, *arguments in batches:
            for name in nulls.dropna():
                raise columns.null_error(name)
            arrays = dict(self._arrays(iter(arguments)))
            results: dict[str, list[Array]] = {f"_{place}": [] for place in range(self.outputs)}
            for start in range(0, len(nulls), self.rows):
                predict = predict or self.load()
                inputs = {
                    name: np.array(
                        columns.decode(pa.field(name, one.type), one.slice(start, self.rows))
                    )
                    for name, one in arrays.items()
                }
                for rows, output in zip(results.values(), predict(inputs), strict=False):
                    rows.extend(output.reshape(len(output), -1).astype(np.float64))
            yield pandas.DataFrame(results)

    def _arrays(self, arguments: Iterator[Any]) -> Iterator[tuple[str, Any]]:
        for name, is_vector in self.is_vector.items():
            if not is_vector:
                yield name, columns.to_arrow(next(arguments).to_numpy())
                continue
            kinds, sizes, indices, values = (next(arguments) for _ in VECTOR)
            parts = zip((kinds, sizes.fillna(0), indices, values), VECTOR, strict=True)
            arrays = [columns.to_arrow(one.to_numpy(), field.type) for one, field in parts]
            yield name, pa.StructArray.from_arrays(arrays, fields=list(VECTOR))


def _as_label(values: Any, width: int, label: Column | None) -> Any:
    """One number for a scalar label has the label's type. All else is a vector."""
    # On the way from pandas, NaN has become null.
    values = functions.transform(values, lambda one: functions.coalesce(one, functions.lit(np.nan)))
    if width != 1 or (label and label.shape):
        return array_to_vector(values)
    dtype = np.dtype(label.dtype if label else "float64")
    if dtype.kind not in "biu":
        return values[0].cast("float" if dtype == np.float32 else "double")
    if dtype.kind == "b":
        return functions.when(~functions.isnan(values[0]), functions.bround(values[0]) != 0)
    signed = np.dtype("int64") if dtype.kind == "u" else dtype  # Spark has no unsigned types.
    rounded = functions.bround(values[0])
    fits = functions.abs(rounded) < 2.0 ** (8 * signed.itemsize - 1)  # Spark's NaN is greatest.
    return functions.when(fits, rounded).cast(from_arrow_type(pa.from_numpy_dtype(signed)))


def _widths(load: Callable[[], Predict], inputs: Mapping[str, Column], count: int) -> list[int]:
    """Spark wants the schema first. A trial on blank rows gives it without computing any rows."""
    trial = load()(columns.blank_rows(inputs))
    if len(trial) < count or any(one.shape[:1] != (2,) for one in trial[:count]):
        raise ValueError(
            f"the model must give {count} outputs, each with a row for each row of its inputs; "
            f"for 2 rows their shapes were {[list(one.shape) for one in trial]}"
        )
    return [one.size // 2 for one in trial[:count]]


def with_predictions(
    df: Any,
    load: Callable[[], Predict],
    features: Sequence[str],
    outputs: Mapping[str, str],
    trained_on: Mapping[str, Column],
) -> Any:
    """`outputs` has each new column's label. `load` is called here, and in each task."""
    columns.require_columns(features, df.columns, "the DataFrame")
    if taken := [name for name in outputs if name in df.columns]:
        raise ValueError(f"the DataFrame already has a column {taken[0]!r}; call setOutputCols()")
    known = trained_on if all(name in trained_on for name in features) else _first_row(df, features)
    inputs = {name: known[name] for name in features}
    widths = _widths(load, inputs, len(outputs))

    is_vector = {name: isinstance(df.schema[name].dataType, UserDefinedType) for name in features}
    rows = min(_BATCH_ROWS, columns.rows_in(_BATCH_BYTES, inputs.values()))
    task = _Task(load, is_vector, len(outputs), rows)

    # Spark tells the kind of a UDF by these annotations, and 3.4 does not know `tuple`.
    def predict(batches: Iterator[Tuple[pandas.Series, ...]]) -> Iterator[pandas.DataFrame]:  # noqa: UP006
        return task.run(batches)

    schema = ", ".join(f"_{place} array<double>" for place in range(len(outputs)))
    both = f"outputs_{uuid.uuid4().hex}"
    df = df.withColumn(both, functions.pandas_udf(predict, schema)(*_arguments(df, is_vector)))
    added = [
        _as_label(df[both][f"_{place}"], widths[place], trained_on.get(label)).alias(name)
        for place, (name, label) in enumerate(outputs.items())
    ]
    return df.select("*", *added).drop(both)
