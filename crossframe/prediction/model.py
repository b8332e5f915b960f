"""A model with the plan that it was fitted on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from crossframe.errors import CrossframeError, format_value
from crossframe.io import paths
from crossframe.io.credentials import redact_secrets
from crossframe.io.databases import Database
from crossframe.parsing.numbers import as_numbers, parse_number_scalar, parse_numbers
from crossframe.plan.backends.arrays import apply_plan
from crossframe.prediction.ensemble import Ensemble
from crossframe.prediction.predictors import LinearPredictor
from crossframe.prediction.storage import deserialize_ensemble, serialize_ensemble
from crossframe.serving.plan import Plan, load_plan
from crossframe.table.checks import raise_if_invalid_rows
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.utils.arrays import Floats

if TYPE_CHECKING:
    from crossframe.plan.backends.sql.dialects import Dialect
    from crossframe.plan.backends.sql.stages import Stage

_EXPOSURE_REMEDY = "Give every row an exposure, or omit the column to predict rates."


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted model, which predicts from raw rows. Get one from a `Result`, a `Version` or `load_model`.

    A prediction is the outcome's expected value. With an exposure it is the expected total if the rows have that
    column, and otherwise the rate per unit. For survival it is a relative hazard.

    Attributes
    ----------
    plan : Plan
        The plan that prepares its features.
    ensemble : object
        The fitted predictors.

    Examples
    --------
    >>> import pandas as pd, crossframe as cf
    >>> sales = pd.DataFrame({"shop": ["a", "b"] * 200, "spend": [10.5, 30, 12, 28, 11, 29, 13, 31] * 50})
    >>> model = cf.design(sales, "spend", model="linear").model
    >>> model.predict(pd.DataFrame({"shop": ["a", "b"]})).round()
       prediction
    0        12.0
    1        29.0
    """

    plan: Plan
    ensemble: Ensemble

    def __repr__(self) -> str:
        return f"<Model: {describe_model(self.ensemble.summary)}>"

    @cached_property
    def columns(self) -> list[str]:
        """The names of the predictions: `prediction`, `probability_CLASS` in sorted order, or `prediction_OUTCOME`."""
        return [self._unsorted_columns[index] for index in self._column_order]

    @property
    def metrics(self) -> pd.DataFrame:
        """The out-of-fold metrics: a row for the model, and then one for each part of a blend."""
        return pd.DataFrame.from_dict(self.ensemble.summary["metrics"], orient="index")

    @property
    def calibration(self) -> pd.DataFrame:
        """The mean out-of-fold prediction and outcome, in ten bins of the prediction."""
        return pd.DataFrame(list(self.ensemble.summary["calibration"]))

    def predict(self, frame: Any) -> Any:
        """Predict for a table of new rows.

        Parameters
        ----------
        frame : pandas, Polars or Arrow table
            New rows, as for `Plan.prepare`. Kept columns are not needed.

        Returns
        -------
        pandas, Polars or Arrow table
            The model's `columns`, in a table of the same kind, with the same index and order of rows.
        """
        adapter = FrameAdapter(frame, self.plan.known_columns)
        prepared = self._feature_plan.prepare(adapter.table)
        rates = self.ensemble.predict(np.asarray(prepared, np.float64))
        return adapter.build_output(self._tabulate_predictions(rates, adapter), ())

    def predict_record(self, record: Mapping[Any, Any]) -> dict[str, float]:
        """Predict for one new row.

        Parameters
        ----------
        record : dict
            A value for each column that the plan reads. Use None for a missing value.

        Returns
        -------
        dict
            The values that `predict` gives, by column.
        """
        return self._predict_records([record])[0]

    def to_sql(
        self,
        table: str,
        dialect: Literal["duckdb", "postgres", "postgresql", "sqlite", "spark"] = "duckdb",
        *,
        rates: bool = False,
        lookups: str | PathLike[str] | Database | None = None,
        lookups_name: str | None = None,
    ) -> str:
        """Write a linear model and its plan as one query.

        Parameters
        ----------
        table, dialect : str
            As in `Plan.to_sql`.
        rates : bool
            Predict per unit of exposure, for a table without the exposure column.
        lookups, lookups_name : optional
            As in `Plan.to_sql`.

        Returns
        -------
        str
            A SELECT that gives the values of `predict`, followed by the kept columns.
        """
        from crossframe.plan.backends.sql.export import export_sql  # sqlglot is slow to import.
        from crossframe.prediction.sql import compile_linear_model

        (part, *other_parts), outcome = self.ensemble.parts, self.plan.outcome
        predictor = self.ensemble.predictors[part.indices[0]]
        if other_parts or not isinstance(predictor, LinearPredictor):
            raise CrossframeError(
                f"The model {format_value(self.ensemble.summary['name'])} has no SQL form. Train with model='linear', "
                "or export only the features with plan.to_sql."
            )

        def compile_output(sql_dialect: "Dialect", stages: "list[Stage]", features: list[str]) -> dict[str, str]:
            exposure = None if rates else outcome.exposure
            values = compile_linear_model(predictor, outcome.kind, exposure, sql_dialect, stages, features)
            values = [f"1 - {values[0]}", *values] if outcome.kind == "binary" else values
            return {name: values[index] for name, index in zip(self.columns, self._column_order, strict=True)}

        return export_sql(
            self.plan, table, dialect, None if lookups is None else str(lookups), lookups_name, compile_output
        )

    def save(self, directory: str | PathLike[str]) -> None:
        """Write the model and its plan as files that `load_model` opens. Nothing is pickled.

        Parameters
        ----------
        directory : str or path
            A new or empty directory, or an fsspec URL.
        """
        root = paths.to_absolute(directory)
        if paths.list_directory(root):
            raise CrossframeError(f"{format_value(redact_secrets(root))} is not empty. Choose a new directory.")
        self.plan.save(f"{root}/plan.json")
        for name, content in serialize_ensemble(self.ensemble).items():
            paths.write_bytes(f"{root}/{name}", content)

    def _predict_rates(self, frame: FrameAdapter) -> Floats:
        """Return predictions [target, row] per unit of exposure, with no warnings about the rows."""
        return self.ensemble.predict(np.asarray(apply_plan(self._feature_plan, frame), np.float64))

    def _predict_records(self, records: Sequence[Mapping[Any, Any]]) -> list[dict[str, float]]:
        x = np.array([list(self._feature_plan.prepare_record(record).values()) for record in records])
        exposure = np.array(list(map(self._read_record_exposure, records)))
        values = self._expand_rates(self.ensemble.predict(x), exposure)
        return [dict(zip(self.columns, row, strict=True)) for row in values.T.tolist()]

    def _read_record_exposure(self, record: Mapping[Any, Any]) -> float:
        if (name := self.plan.outcome.exposure) not in record:
            return 1.0
        if not 0 <= (exposure := parse_number_scalar(record[name], str(name))) < math.inf:
            raise CrossframeError(f"The exposure {format_value(name)} is negative or missing. {_EXPOSURE_REMEDY}")
        return exposure

    def _tabulate_predictions(self, rates: Floats, frame: FrameAdapter) -> pd.DataFrame:
        exposure = np.ones(1)
        if (name := self.plan.outcome.exposure) is not None and name in frame.labels:
            exposure = as_numbers(frame.get_column(name), name)
            raise_if_invalid_rows(
                ~(exposure >= 0), f"The exposure {format_value(name)}", "negative or missing", _EXPOSURE_REMEDY
            )
        return pd.DataFrame(self._expand_rates(rates, exposure).T, columns=self.columns)

    def _expand_rates(self, rates: Floats, exposure: Floats) -> Floats:
        """Convert predictions [target, row] to the values of `columns`, as [column, row]."""
        values = np.vstack([1 - rates, rates]) if self.plan.outcome.kind == "binary" else rates * exposure
        return values[self._column_order]

    @cached_property
    def _feature_plan(self) -> Plan:
        return replace(self.plan, keep=(), sparse=False)

    @cached_property
    def _unsorted_columns(self) -> list[str]:
        outcome = self.plan.outcome
        if outcome.kind in ("binary", "multiclass"):
            return [f"probability_{label}" for label in outcome.classes]
        return [f"prediction_{name}" for name in outcome.names] or ["prediction"]

    @cached_property
    def _column_order(self) -> list[int]:
        """Classes are sorted as numbers if they all are, and otherwise as text."""
        if self.plan.outcome.kind not in ("binary", "multiclass"):
            return list(range(len(self._unsorted_columns)))
        numbers = parse_numbers(pa.array(labels := self.plan.outcome.classes))[0]
        order: list[int] = np.argsort(np.array(labels) if np.isnan(numbers).any() else numbers).tolist()
        return order


def describe_model(summary: Mapping[str, Any]) -> str:
    """Describe a model in one line, from its `Ensemble.summary`."""
    metrics = summary["metrics"][summary["name"]]
    figures = ", ".join(f"{name} {value:.3g}" for name, value in metrics.items() if not name.startswith("mean_"))
    weights = ", ".join(f"{weight:.0%} {name}" for name, weight in summary["weights"].items())
    blend = f" ({weights})" if len(summary["weights"]) > 1 else ""
    rows = f"{summary['rows']:,}" + (
        f" of the {summary['table_rows']:,}" if summary["rows"] < summary["table_rows"] else ""
    )
    return f"{summary['name']}{blend}, fitted on {rows} rows; in {summary['folds']} folds, {figures}"


def load_model(directory: str | PathLike[str]) -> Model:
    """Load a model that `Model.save` wrote, or the one in a version's directory.

    Parameters
    ----------
    directory : str or path
        A directory, or an fsspec URL.

    Returns
    -------
    Model
        The model, with its plan.

    Raises
    ------
    CrossframeError
        If a file is missing or corrupt, or the model was fitted on another plan.
    """
    root = paths.to_absolute(directory)
    plan, name = load_plan(f"{root}/plan.json"), repr(redact_secrets(root))
    ensemble = deserialize_ensemble(lambda file_name: paths.read_bytes(f"{root}/{file_name}"), name)
    if list(ensemble.columns) != [feature.name for feature in plan.features]:
        raise CrossframeError(f"The model {name} was fitted on another plan. Restore both from one copy.")
    return Model(plan, ensemble)
