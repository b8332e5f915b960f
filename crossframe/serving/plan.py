"""The plan: a treatment fitted on all training rows, for new data."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any, Literal

import pandas as pd

from crossframe.errors import CrossframeError, CrossframeWarning, TrainingRowsWarning, format_value, suggest_name
from crossframe.io.databases import Database
from crossframe.monitoring.batch_counts import count_batch
from crossframe.monitoring.drift import DriftReport, report_drift
from crossframe.monitoring.training_overlap import build_training_rows_warning
from crossframe.monitoring.unseen_levels import build_unseen_warnings
from crossframe.options import DriftLimits
from crossframe.parsing.levels import is_text
from crossframe.plan.backends.arrays import apply_plan, build_bucket_index
from crossframe.plan.backends.record import RecordPreparer
from crossframe.plan.serialization import deserialize_plan, read_plan, serialize_plan, write_plan
from crossframe.plan.spec import PlanSpec
from crossframe.serving.attribution import aggregate_by_source, explain_joint_impact
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.text_parsing import mask_new_words


@dataclass(frozen=True, eq=False, repr=False)
class Plan(PlanSpec):
    """A fitted transformation from new rows to the cross-frame's columns.

    Get one from `design`, `load_plan` or a `Version`. Do not prepare the training rows with it, which would leak their
    outcomes: train on the cross-frame. A plan is pickled in the plan file's format, so later releases can load it.

    Attributes
    ----------
    outcome : Outcome
        The `name`, `kind` and `classes` of what the plan was fitted to.
    training_rows : int
        The number of training rows.
    roles : dict of str to str
        The role of each source column: `input`, `time`, `group`, `id` or `metadata`.
    inputs, axes, features, keep, dtype, sparse, profiles, sketch
        The other keys of the plan file.

    Examples
    --------
    >>> import pandas as pd, crossframe as cf
    >>> sales = pd.DataFrame({"shop": ["a", "b"] * 10, "spend": [10, 30, 12, 28] * 5})
    >>> plan = cf.design(sales, "spend", coders=["impact"], smoothing=0).plan
    >>> plan.prepare(pd.DataFrame({"shop": ["b", "unseen"]}))
       shop_impact
    0          9.0
    1          0.0
    >>> plan.prepare_record({"shop": "a"})
    {'shop_impact': -9.0}
    """

    def __repr__(self) -> str:
        outcome = "no outcome" if self.outcome.name is None else f"{self.outcome.kind} {self.outcome.name!r}"
        return f"<Plan: {len(self.required)} columns in, {len(self.columns)} out; {outcome}>"

    def __reduce__(self) -> tuple[Callable[[bytes], "Plan"], tuple[bytes]]:
        return _unpickle_plan, (serialize_plan(self),)

    def prepare(
        self, frame: Any, *, variables: Iterable[str] | None = None, coders: Iterable[str] | None = None
    ) -> Any:
        """Transform a table of new rows.

        Parameters
        ----------
        frame : pandas, Polars or Arrow table
            New rows. Extra columns, column order and the case of column names are ignored.
        variables, coders : iterable of str, optional
            Restrict the output, as in `select`.

        Returns
        -------
        pandas, Polars or Arrow table
            The plan's columns, in a table of the same kind, with the same index and order of rows.

        Warns
        -----
        TrainingRowsWarning
            If the table contains a large fraction of the training rows.
        CrossframeWarning
            If far more of its rows have unseen levels than training predicts.

        Examples
        --------
        An unseen level has an impact of 0, and a missing number is replaced by the training mean.

        >>> import pandas as pd, crossframe as cf
        >>> sales = pd.DataFrame({"shop": ["a", "b"] * 10, "price": [1.5, 2.5, 3.5, 4.5] * 5})
        >>> sales["spend"] = [10, 30, 12, 28] * 5
        >>> plan = cf.design(sales, "spend", coders=["impact", "clean"], smoothing=0).plan
        >>> new_rows = pd.DataFrame({"shop": ["a", "unseen", "b"], "price": [1.5, 4.5, None]})
        >>> plan.prepare(new_rows)
           shop_impact  price
        0         -9.0    1.5
        1          0.0    4.5
        2          9.0    3.0
        """
        plan = self if variables is None and coders is None else self.select(variables=variables, coders=coders)
        adapter = FrameAdapter(frame, plan.known_columns)
        # The record back end is much faster for one row, but compiling it pays off only if the plan is reused.
        is_record = adapter.n_rows == 1 and plan is self and not self.sparse
        if is_record and (derived := self._record_preparer.prepare_single_row(adapter)) is not None:
            return adapter.build_output(derived, (name for name in self.keep if name in adapter.labels))
        adapter = _mask_new_words(adapter, plan)
        index = build_bucket_index(plan, adapter)
        if warning := build_training_rows_warning(plan, adapter, index.columns):
            warnings.warn(warning.message, TrainingRowsWarning, stacklevel=2)
        prepared = apply_plan(plan, adapter, index)
        for warning in build_unseen_warnings(plan, index):
            warnings.warn(warning.message, CrossframeWarning, stacklevel=2)
        return prepared

    def prepare_record(self, record: Mapping[Any, Any]) -> dict[str, Any]:
        """Transform one new row, in microseconds.

        Parameters
        ----------
        record : dict
            A value for each of the `required` columns. Use None for a missing value.

        Returns
        -------
        dict
            The values that `prepare` gives, by column.
        """
        return self._record_preparer(record)

    def select(self, *, variables: Iterable[str] | None = None, coders: Iterable[str] | None = None) -> "Plan":
        """Return a plan with fewer output columns.

        Parameters
        ----------
        variables : iterable of str, optional
            Keep the derived columns that are listed, or whose source columns are all listed.
        coders : iterable of str, optional
            Keep only these coders' columns.

        Returns
        -------
        Plan
            The smaller plan, which needs only the columns that it reads.
        """
        features = self.features
        if variables is not None:
            valid_names = [*(input_.column for input_ in self.inputs), *(feature.name for feature in features)]
            names = _validate_names(variables, valid_names, "column")
            features = tuple(
                feature for feature in features if feature.name in names or names.issuperset(feature.columns)
            )
        if coders is not None:
            names = _validate_names(coders, [feature.coder for feature in self.features], "coder")
            features = tuple(feature for feature in features if feature.coder in names)
        return replace(self, features=features)

    def explain(self, frame: Any, outcome_class: Any = None) -> Any:
        """Decompose each row's `joint_impact` into contributions of source columns and pairs of columns.

        Parameters
        ----------
        frame : pandas, Polars or Arrow table
            New rows.
        outcome_class : optional
            The class or outcome to explain. By default all are explained, in columns named `CLASS: SOURCE`.

        Returns
        -------
        pandas, Polars or Arrow table
            A column for each source, and one named `A x B` for each pair. Each row adds up to its `joint_impact`.
        """
        adapter = FrameAdapter(frame, self.known_columns)
        return adapter.build_output(explain_joint_impact(self, adapter, outcome_class), ())

    def by_source(self, values: Any, frame: Any = None) -> "pd.Series[float] | pd.DataFrame":
        """Aggregate a model's importances, or its SHAP values, by source column.

        A column that is derived from several sources is split equally among them.

        Parameters
        ----------
        values : array, Series, dict or DataFrame
            A number for each derived column, or a row of them for each row of `frame`. An array is in the plan's order.
        frame : pandas, Polars or Arrow table, optional
            Raw rows, used to split `joint_impact` as in `explain`. Without them it is reported as `(all)`.

        Returns
        -------
        pandas.Series or pandas.DataFrame
            The same totals by source column, in descending order of magnitude.
        """
        return aggregate_by_source(self, values, None if frame is None else FrameAdapter(frame, self.known_columns))

    def drift(self, frame: Any, limits: DriftLimits | None = None) -> DriftReport:
        """Compare a batch with the training data, column by column.

        Parameters
        ----------
        frame : pandas, Polars or Arrow table
            The batch.
        limits : DriftLimits, optional
            The thresholds for differences in excess of sampling error.

        Returns
        -------
        DriftReport
            Statistics for each column, and the columns that drifted.
        """
        return report_drift(self, [count_batch(self, FrameAdapter(frame, self.known_columns))], limits or DriftLimits())

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan, atomically, as one JSON file that `load_plan` opens.

        Parameters
        ----------
        path : str or path
            A file, or an fsspec URL.
        """
        write_plan(self, path)

    def to_sql(
        self,
        table: str,
        dialect: Literal["duckdb", "postgres", "postgresql", "sqlite", "spark"] = "duckdb",
        *,
        lookups: str | PathLike[str] | Database | None = None,
        lookups_name: str | None = None,
    ) -> str:
        """Write the plan as one query.

        Parameters
        ----------
        table : str
            The table of new rows. A dot separates the schema.
        dialect : {"duckdb", "postgres", "sqlite", "spark"}
            The database.
        lookups : str, path or Database, optional
            A `.parquet` file or a database's table to write the lookup tables to, which keeps the query short.
            By default they are inside the query.
        lookups_name : str, optional
            The table that you will load that file into. By default DuckDB and Spark read the file itself, and the
            other databases read a table named after the file.

        Returns
        -------
        str
            A SELECT that gives the values of `prepare`.

        Raises
        ------
        CrossframeError
            If the plan exceeds a limit of the database. The message names the limit.
        """
        from crossframe.plan.backends.sql.export import export_sql  # sqlglot is slow to import.

        return export_sql(self, table, dialect, None if lookups is None else str(lookups), lookups_name)

    @cached_property
    def _record_preparer(self) -> RecordPreparer:
        return RecordPreparer(self)


def load_plan(path: str | PathLike[str]) -> Plan:
    """Load a plan that `Plan.save` wrote. Loading never executes code from the file.

    Parameters
    ----------
    path : str or path
        A file, or an fsspec URL.

    Returns
    -------
    Plan
        The plan as it was saved.

    Raises
    ------
    CrossframeError
        If the file is corrupt, is not a plan, or is in a newer format.
    """
    return read_plan(Plan, path)


def _unpickle_plan(content: bytes) -> Plan:
    return deserialize_plan(Plan, content, "in the pickle")


_unpickle_plan.__module__ = "crossframe"  # Pickles store this import path, so it must stay stable.


def _validate_names(names: Iterable[str], valid_names: list[str], noun: str) -> set[str]:
    requested = {names} if isinstance(names, str) else set(map(str, names))
    for name in sorted(requested - set(valid_names)):
        raise CrossframeError(f"The plan has no {noun} {format_value(name)}. {suggest_name(name, valid_names)}")
    return requested


def _mask_new_words(frame: FrameAdapter, plan: PlanSpec) -> FrameAdapter:
    for input_ in plan.used_inputs:
        has_words = input_.type == "number" and input_.na_values and input_.column in frame.labels
        if has_words and is_text((column := frame.get_column(input_.column)).type):
            column, warning = mask_new_words(column, input_)
            if warning:
                warnings.warn(warning.message, CrossframeWarning, stacklevel=3)
                frame = frame.override_columns({input_.column: column})
    return frame
