"""The effects methods of `Result` and `Version`. Serving imports this module, so its own imports are lazy."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import pandas as pd

from crossframe.errors import CrossframeError
from crossframe.serving.plan import Plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from crossframe.prediction.model import Model
    from crossframe.report.diagnostics import DesignDiagnostics


class EffectsMixin(ABC):
    if TYPE_CHECKING:

        @property
        def plan(self) -> Plan: ...

        def get_model(self) -> "Model": ...

    @property
    @abstractmethod
    def _diagnostics(self) -> "DesignDiagnostics": ...

    def effects(self, column: Any, outcome_class: Any = None) -> pd.DataFrame:
        """Return the effect on the outcome of each level or numeric range of a column.

        Parameters
        ----------
        column : str or tuple of str
            A source column, a part of a date such as `sold_weekday`, a formula, or the columns of a pair or of
            coordinates.
        outcome_class : optional
            The class, or one outcome of a multioutput design. By default all are listed.

        Returns
        -------
        pandas.DataFrame
            The `level`, its `rows` and their `mean` outcome; the `effect`, its `standard_error`, and its interval from
            `lower` to `upper`; and the `adjusted_effect` and `adjusted_standard_error`, with the other columns held
            fixed. Effects on a log scale also have a `ratio` and an `adjusted_ratio`. Ranges have a `low` and a `high`.
        """
        from crossframe.report.effects.public_table import format_public_effects

        outcome = self.plan.outcome
        return format_public_effects(self._diagnostics.select_effects(column, outcome, outcome_class), outcome)

    def plot_effects(self, column: Any, outcome_class: Any = None) -> "Figure":
        """Plot a column's marginal and adjusted effects in the outcome's units, with 95% intervals.

        Parameters
        ----------
        column : str or tuple of str
            As in `effects`.
        outcome_class : optional
            The class, or one outcome of a multioutput design. By default, the one with the most significant effects.

        Returns
        -------
        matplotlib.figure.Figure
            Notebooks display it. Call its `savefig` to write it to a file.
        """
        from crossframe.report.plot import plot_effects

        effects = self._diagnostics.select_effects(column, self.plan.outcome, outcome_class)
        return plot_effects(effects, self.plan.outcome, self._diagnostics.overall_means)

    def rating_table(self) -> pd.DataFrame:
        """Return a linear model on `adjusted` codes as a base rate and relativities, whose product is its prediction.

        It needs `model="linear"` and `coders=["adjusted"]`. For a binary outcome, the product is the odds.

        Returns
        -------
        pandas.DataFrame
            The base rate, and then each `column`'s `level` with its `relativity`, and its `exposure` and `rows` in
            training. A range covers the values above `low` and up to `high`.
        """
        from crossframe.report.rating_table import build_rating_table

        model, summaries = self.get_model(), self._diagnostics.summaries
        if summaries is None:
            raise CrossframeError("This version has no saved exposures. Train it again.")
        return build_rating_table(model, summaries)
