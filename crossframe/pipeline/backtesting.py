"""Rolling-origin validation: design and fit on the rows known at each origin, and predict the next period."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from crossframe.errors import CrossframeError, format_value
from crossframe.keywords import add_field_keywords, merge_settings
from crossframe.modelling.metrics import compute_metrics
from crossframe.pipeline.design import design
from crossframe.pipeline.maturity import drop_immature_rows
from crossframe.prediction.model import Model
from crossframe.settings import Settings
from crossframe.splits.folds import Folds
from crossframe.table.encoded import encode_frame
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.schema_inference import TableSpec, infer_table_spec, parse_training_frame, scan_table
from crossframe.table.time_column import read_times
from crossframe.training.baseline_hazard import BaselineHazard
from crossframe.training.label_maturity import Maturity, convert_duration
from crossframe.utils.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PERIODS = 100


@dataclass(frozen=True, repr=False)
class Backtest:
    """What `backtest` returns.

    Attributes
    ----------
    by_period : pandas.DataFrame
        A row for each period: its first and last time, its row count, the rows that its model was fitted on, that
        model's `validated_skill` in its own folds, and the metrics of its predictions for the period.
    predictions : pandas.DataFrame
        The `period` and the predictions of each tested row, with the input's index.
    """

    by_period: pd.DataFrame
    predictions: pd.DataFrame

    def plot(self) -> "Figure":
        """Plot each period's skill, and its mean prediction against its mean outcome.

        Returns
        -------
        matplotlib.figure.Figure
            The figure. Save it with `savefig`.
        """
        from crossframe.report.backtest_plot import plot_backtest  # Matplotlib is slow to import.

        return plot_backtest(self.by_period)

    def __repr__(self) -> str:
        periods = self.by_period
        skill = np.average(periods["skill"], weights=periods["rows"])
        return f"<Backtest: {len(periods)} periods, {len(self.predictions):,} rows, mean skill {skill:.3f}>"

    def _repr_html_(self) -> str:
        return self.by_period.to_html(float_format="{:.3f}".format)


@add_field_keywords(Settings)
def backtest(
    frame: Any,
    outcome: Any = None,
    *,
    periods: int = 5,
    horizon: str | float | None = None,
    progress: bool = True,
    settings: Settings | None = None,
    **keywords: Any,
) -> Backtest:
    """Replay the past: at the start of each period, design and fit on what was known, and predict that period.

    Labels that were still pending at that time, by `label_delay` or `label_time`, are not used. The `model` is
    `auto` unless it is set.

    Parameters
    ----------
    frame : pandas, Polars or Arrow table
        Rows with a time column.
    outcome : str or list of str
        The column to predict, or several numeric ones.
    periods : int
        The number of periods, which end at the last mature row.
    horizon : str or float, optional
        The length of a period, such as 30D. By default the periods share the later half of the rows equally.
    progress : bool
        Show a progress bar on standard error.
    settings : Settings, optional
        Base settings, which the keywords override.
    {fields}

    Returns
    -------
    Backtest
        The metrics by period, and the predictions.

    Examples
    --------
    >>> import numpy as np, pandas as pd, crossframe as cf
    >>> days = pd.DataFrame({"day": pd.date_range("2026-01-01", periods=300), "x": np.sin(np.arange(300) ** 2)})
    >>> days["y"] = days["x"] + np.cos(np.arange(300) ** 3)
    >>> result = cf.backtest(days, "y", periods=2, horizon="30D", label_delay="10D", model="linear", progress=False)
    >>> result.by_period["training_rows"].tolist()
    [220, 250]
    """
    from rich.console import Console
    from rich.progress import track

    settings = merge_settings(settings, outcome, keywords)
    if settings.outcome is None or not 1 <= periods <= _MAX_PERIODS:
        raise CrossframeError(f"A backtest needs an outcome, and from 1 to {_MAX_PERIODS} periods, not {periods}.")
    if settings.kind == "survival" and not settings.has_label_timing:
        raise CrossframeError(
            "A backtest of survival would train on follow-up after each origin. "
            "Set label_delay to the longest duration, or label_time to the end of each row's follow-up."
        )
    source = parse_training_frame(FrameAdapter(frame), settings)
    mature, maturity = drop_immature_rows(source, settings)
    spec = infer_table_spec([scan_table(mature, settings)], settings)
    if spec.time is None:
        raise CrossframeError("A backtest needs a time column, and none was detected. Name it in time.")
    times, is_datetime = read_times(source, spec.time.column)
    length = None if horizon is None else convert_duration(str(horizon), "horizon", spec.time.column, is_datetime)
    origins = _choose_origins(times[mature.source_rows], spec, periods, length)
    settings = _pin_settings(settings, spec, maturity, is_datetime)

    summaries: list[dict[str, Any]] = []
    predictions = []
    bounds = list(pairwise([*origins, np.inf]))
    for start, end in track(bounds, "Backtesting", console=Console(stderr=True), disable=not progress):
        is_tested = (start <= times[mature.source_rows]) & (times[mature.source_rows] < end)
        model = _fit_at_origin(source, settings, times, start, len(summaries) + 1)
        test = FrameAdapter(mature.take(np.flatnonzero(is_tested)))
        rates = model._predict_rates(test)
        rows = mature.source_rows[is_tested]
        labels = source.table.index[rows] if isinstance(source.table, pd.DataFrame) else rows
        predictions.append(model._tabulate_predictions(rates, test).set_axis(labels))
        predictions[-1].insert(0, "period", len(predictions))
        first, last = test.table[spec.time.column].agg(["min", "max"])
        summaries.append(
            {"start": first, "end": last, "rows": test.n_rows, "training_rows": model.plan.training_rows}
            | {"validated_skill": model.metrics["skill"].iloc[0]}
            | _measure_period(model, rates, test, spec, settings)
        )
    return Backtest(
        pd.DataFrame(summaries, pd.RangeIndex(1, len(summaries) + 1, name="period")), pd.concat(predictions)
    )


def _choose_origins(times: Floats, spec: TableSpec, period_count: int, length: float | None) -> list[float]:
    """Return the first time of each nonempty period. Without a `length`, no day or other time unit is split."""
    assert spec.time is not None
    times = np.sort(times[~np.isnan(times)])
    if length:
        starts = np.searchsorted(times, times[-1] - length * np.arange(period_count, 0, -1), "right")
    else:
        units = spec.time.to_periods(times)
        starts = np.searchsorted(
            units, units[len(times) * (period_count + np.arange(period_count)) // (2 * period_count)]
        )
    if not starts[0]:
        raise CrossframeError(
            f"No row of {format_value(spec.time.column)} precedes the first period. "
            "Use fewer periods or a shorter horizon."
        )
    origins: list[float] = np.unique(times[starts]).tolist()
    return origins


def _pin_settings(settings: Settings, spec: TableSpec, maturity: Maturity | None, is_datetime: bool) -> Settings:
    """Give every period the whole table's time column and outcome kind, and the delay that its missing labels imply."""
    assert spec.time is not None
    changes: dict[str, Any] = {"model": settings.model or "auto", "time": spec.time.column}
    if spec.outcome.kind != "multioutput":
        changes["kind"] = spec.outcome.kind
    if maturity and maturity.cutoff and not settings.has_label_timing:
        changes["label_delay"] = f"{maturity.delay}s" if is_datetime else maturity.delay
    return settings.changed(**changes)


def _fit_at_origin(source: FrameAdapter, settings: Settings, times: Floats, origin: float, period: int) -> Model:
    rows = np.flatnonzero(times < origin)
    known = source.take(rows)
    if settings.label_time is not None:
        is_pending = read_times(source, settings.label_time)[0][rows] >= origin
        known = known.assign(
            **{name: known[name].mask(is_pending) for name in (*settings.outcomes, settings.label_time)}
        )
    try:
        model = design(known, settings=settings).model
    except CrossframeError as error:
        error.args = (f"Before period {period}: {error}",)
        raise
    assert model is not None
    return model


def _measure_period(
    model: Model, rates: Floats, test: FrameAdapter, spec: TableSpec, settings: Settings
) -> dict[str, float]:
    """Outcomes are read as the period's model knows them, so a class that it never saw counts as none of its own."""
    outcome = model.plan.outcome
    period_spec = replace(spec, inputs=(), outcome=outcome, outcome_offsets=(0.0,) * len(outcome.targets))
    table = encode_frame(test, period_spec, settings.model_copy(update={"holdout": 0}))
    if outcome.kind == "survival":
        folds = Folds(np.zeros(test.n_rows, np.int16), np.ones((1, 1), bool))
        table = BaselineHazard.from_table(table, folds).apply_exposure(table, folds)
    weights = np.ones(test.n_rows) if table.outcome_weights is None else table.outcome_weights
    if not weights.any():
        return {}
    return compute_metrics(outcome.kind, table.outcome, rates, weights, model.ensemble.baseline)
