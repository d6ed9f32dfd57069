"""The base of every estimator, and of the models that they fit."""

import random
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from pyspark.ml import Estimator, Model

from horovod.spark.common import util
from horovod.spark.common.backend import Backend, SparkBackend
from horovod.spark.common.columns import Column
from horovod.spark.common.dataset import Dataset
from horovod.spark.common.params import EstimatorParams, ModelParams
from horovod.spark.common.prediction import Predict, with_predictions
from horovod.spark.common.run import Run
from horovod.spark.common.serialization import Stored
from horovod.spark.common.store import Index, Store


def _unique(prefix: str) -> str:
    return f"{prefix}_{int(time.time())}_{uuid.uuid4().hex[:8]}"


class HorovodEstimator(Estimator, EstimatorParams, Stored):
    _RUN_PREFIX: ClassVar[str]
    _UNUSED: ClassVar[tuple[str, ...]] = ()  # Horovod takes these too, and never reads them.

    def fit(self, df: Any, params: Any = None) -> Any:
        """Trains a copy of the model on a DataFrame, and returns it as a transformer."""
        return super().fit(df, params)

    def fit_on_parquet(self, params: Any = None, dataset_idx: Index = None) -> Any:
        """Like `fit`, on the store's `train_path` and `val_path`, or on `prepare_data`'s data."""
        estimator = self.copy(params) if params else self
        backend, store = estimator._checked_backend(), estimator.getStore()
        if dataset_idx is None and not store.exists(store.get_train_data_path()):
            dataset_idx = util.newest_index(store)
        return estimator._fit_on(backend, dataset_idx)

    def fitMultiple(self, dataset: Any, paramMaps: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Fits a model for each map of parameters. Each has a run of its own, and resumes none."""
        if run_id := self.getRunId():  # Or a fold would start from the model of the last fold.
            paramMaps = [{self.run_id: _unique(run_id), **one} for one in paramMaps]
        return super().fitMultiple(dataset, paramMaps)  # type: ignore[no-any-return]

    def _fit(self, df: Any) -> Any:
        backend, store, index = self._checked_backend(), self.getStore(), _unique("fit")
        try:
            util.write_data(
                df, store, index, self._column_names(), self.getValidation(),
                backend.num_processes() * self.getPartitionsPerProcess(), self.getRandomSeed() or 0,
                self.getCompressSparseCols(), is_raw=self.getTransformationFn() is not None,
            )  # fmt: skip
            return self._fit_on(backend, index)
        finally:
            util.remove_data(store, index)

    def _column_names(self) -> list[str]:
        weights = filter(None, [self.getSampleWeightCol()])
        return list(dict.fromkeys([*self.getFeatureCols(), *self.getLabelCols(), *weights]))

    def _checked_backend(self) -> Backend:
        """Finds what is wrong with the parameters before any data is written."""
        for name in ("model", "store", "feature_cols", "label_cols"):
            if self.getOrDefault(name) is None or self.getOrDefault(name) == []:
                raise ValueError(f"{type(self).__name__} needs the parameter {name}")
        if not isinstance(self.getStore(), Store):
            raise ValueError(
                f"store is a {type(self.getStore()).__name__}; pass Store.create(path)"
            )
        if self.getDataModule() is not None:
            raise ValueError(
                "data_module is refused: a data module reads through Petastorm or NVTabular, which "
                "these estimators do not use; change rows with transformation_fn instead"
            )
        for name in filter(self.getOrDefault, self._UNUSED):
            warnings.warn(f"{type(self).__name__} does not use {name}", stacklevel=2)
        for name in ("loss_weights", "label_shapes"):
            if (given := self.getOrDefault(name)) and len(given) != len(self.getLabelCols()):
                raise ValueError(f"{name} must have one entry for each of {self.getLabelCols()}")
        self.getStore().get_run_path(self.getRunId() or "")
        util.check_validation(self.getValidation())
        self._check_params()
        backend: Backend | None = self.getBackend()
        if backend is not None and self.getNumProc() is not None:
            raise ValueError("backend and num_proc were both given; give only one")
        return backend or SparkBackend(self.getNumProc(), verbose=self.getVerbose())

    def _fit_on(self, backend: Backend, index: Index) -> Any:
        store, names, seed = self.getStore(), self._column_names(), self.getRandomSeed()
        urls = util.data_paths(store, index)[: 2 if self.getValidation() else 1]
        training, *rest = [
            Dataset.open(store, url, names, self.getTransformationFn()) for url in urls
        ]
        removed = self.getTransformationRemovedFields() or ()
        columns = {name: one for name, one in training.describe().items() if name not in removed}
        if (weights := self.getSampleWeightCol()) in columns and columns[weights].shape not in (
            (),
            (1,),
        ):
            raise ValueError(f"the sample weight column {weights!r} must have one number in a row")
        params = {k: v for k, v in self._values().items() if k not in ("backend", "store")}
        run = Run(
            self.getRunId() or _unique(self._RUN_PREFIX), store, training, next(iter(rest), None),
            columns, (random.SystemRandom().getrandbits(63) if seed is None else seed % 2**63),
            seed is not None, self.getUseGpu(), self._dumps(params),
        )  # fmt: skip
        return self.get_model_class()(
            feature_columns=self.getFeatureCols(),
            label_columns=self.getLabelCols(),
            run_id=run.run_id,
            _metadata={name: one._asdict() for name, one in columns.items()},
            **self._train(backend, run),
        )

    def _check_params(self) -> None:
        raise NotImplementedError

    def _train(self, backend: Backend, run: Run) -> dict[str, Any]:
        """Returns the parameters that are particular to the framework's transformer."""
        raise NotImplementedError

    def get_model_class(self) -> Any:
        """The class of the transformer that `fit` returns."""
        raise NotImplementedError


class HorovodModel(Model, ModelParams, Stored):
    def transform(self, df: Any, params: Any = None) -> Any:
        """The DataFrame, with a column added for each of the model's outputs."""
        return super().transform(df, params)

    def _transform(self, df: Any) -> Any:
        names, labels = self.getOutputCols(), self.getLabelColumns()
        if self.getModel() is None or not self.getFeatureColumns() or not labels:
            raise ValueError(
                f"{type(self).__name__} needs model, feature_columns and label_columns"
            )
        if len(set(names)) != len(labels) or len(names) != len(labels):
            raise ValueError(f"outputCols is {names}; it must have a name for each of {labels}")
        trained_on = {k: Column(**v) for k, v in (self.getOrDefault("_metadata") or {}).items()}
        outputs = dict(zip(names, labels, strict=True))
        return with_predictions(df, self._loader(), self.getFeatureColumns(), outputs, trained_on)

    def _loader(self) -> Callable[[], Predict]:
        """A picklable function that builds a copy of the model, on the CPU."""
        raise NotImplementedError
