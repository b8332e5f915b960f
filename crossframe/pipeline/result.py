"""What a design returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any

import pandas as pd

from crossframe.errors import CrossframeError, format_value
from crossframe.io.credentials import redact_secrets
from crossframe.io.paths import write_bytes
from crossframe.prediction.mixin import ModelMixin
from crossframe.prediction.model import Model
from crossframe.report.diagnostics import DesignDiagnostics
from crossframe.report.effects_mixin import EffectsMixin
from crossframe.report.importance import DropColumnImportance, compute_importance
from crossframe.report.page import render_report, render_summary
from crossframe.serving.plan import Plan
from crossframe.splits.cross_validation import CrossValidation
from crossframe.splits.folds import SplitChoice
from crossframe.table.roles import Role
from crossframe.utils.arrays import Ints


@dataclass(frozen=True, repr=False)
class Result(EffectsMixin, ModelMixin):
    """What `design` returns. Train models on `cross_frame`, and use `plan` for new data.

    Attributes
    ----------
    cross_frame : pandas, Polars or Arrow table
        The derived and kept columns of the training rows, each row coded from other folds. It has the input's
        type, index and row order.
    score_frame : pandas.DataFrame
        A row for each derived column, pruned ones included: its R², its significance and whether it is recommended.
    plan : Plan
        The treatment for new data.
    dropped : dict of str to str
        The reason for each column that was left out.
    split : SplitChoice
        The split and the reason for it, the time column, and the inputs that were not encoded.
    cv : CrossValidation
        The folds as a splitter for scikit-learn and LightGBM, which preserves the split's groups.
    row_indices : array of int
        The position in the input of each row of the cross-frame, which omits rows with pending or immature labels.
    model : Model or None
        The model, if the setting `model` asks for one.
    """

    cross_frame: Any
    score_frame: pd.DataFrame
    plan: Plan
    dropped: dict[str, str]
    split: SplitChoice
    cv: CrossValidation
    row_indices: Ints
    model: Model | None
    _drop_column_importance: dict[str, DropColumnImportance]
    _compute_diagnostics: Callable[[], DesignDiagnostics] = field(compare=False)

    @property
    def folds(self) -> Ints:
        """Each row's fold, from 0, in the order of the cross-frame."""
        return self.cv.folds

    @property
    def roles(self) -> dict[str, Role]:
        """The role of each source column: `input`, `time`, `group`, `id` or `metadata`."""
        return dict(self.plan.roles)

    @property
    def importance(self) -> pd.DataFrame:
        """One row for each source column, strongest first: its marginal R², and its drop-column gain in `adds`."""
        return compute_importance(self.score_frame, self._drop_column_importance)

    def report(self, path: str | PathLike[str], since: EffectsMixin | None = None) -> None:
        """Write the report, a web page in one file.

        Parameters
        ----------
        path : str or path
            A file, or an fsspec URL.
        since : Result or Version, optional
            An earlier design, to compare with.
        """
        previous_name = "the earlier design" if isinstance(since, Result) else str(since)
        previous = None if since is None else (previous_name, since._diagnostics)
        page = render_report(
            f"Report on {self.plan.outcome.name or 'a table'}", self.plan.outcome, self._diagnostics, previous
        )
        try:
            write_bytes(path, page.encode())
        except OSError as error:
            raise CrossframeError(
                f"Cannot write the report to {format_value(redact_secrets(str(path)))}: {error.strerror}."
            ) from error

    @cached_property
    def _diagnostics(self) -> DesignDiagnostics:
        return self._compute_diagnostics()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the computed diagnostics instead of the closure, which holds the training rows."""
        return vars(self) | {"_diagnostics": self._diagnostics, "_compute_diagnostics": None}

    def __repr__(self) -> str:
        recommended = int(self.score_frame["recommended"].sum())
        return f"<Result: {self.plan.training_rows:,} rows, {len(self.score_frame)} columns, {recommended} recommended>"

    def _repr_html_(self) -> str:
        return render_summary(
            self.plan.outcome, self.plan.training_rows, self.score_frame, self.importance, self.dropped, str(self.split)
        )
