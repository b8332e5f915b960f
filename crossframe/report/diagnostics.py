"""The diagnostics of a design, which a `Result` holds and a `Version` saves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any

import pandas as pd

from crossframe.errors import CrossframeError, format_value, suggest_name
from crossframe.report.importance import compute_importance
from crossframe.table.outcome import Outcome

_MAX_INTERACTION_COLUMNS = 6


@dataclass(frozen=True)
class DesignDiagnostics:
    """A design's scores, effects and manifest. `effects` and `summaries` are None if they were not saved."""

    row_count: int
    columns: list[str]
    score_frame: pd.DataFrame
    manifest: dict[str, Any]
    effects: pd.DataFrame | None
    summaries: pd.DataFrame | None

    @cached_property
    def importance(self) -> pd.DataFrame:
        return compute_importance(self.score_frame, self.manifest["additions"])

    @cached_property
    def overall(self) -> pd.DataFrame:
        """The summary of all rows, for each target."""
        return pd.DataFrame() if self.summaries is None else self.summaries[self.summaries["kind"] == "overall"]

    @cached_property
    def overall_means(self) -> dict[str | None, float]:
        rows = self.overall.to_dict("records")
        return {None if pd.isna(row["outcome_class"]) else row["outcome_class"]: row["mean"] for row in rows}

    def select_effects(self, column: Any, outcome: Outcome, outcome_class: Any) -> pd.DataFrame:
        """Return the rows of `effects` for one factor, and for `outcome_class` if that is not None."""
        if outcome.kind == "none":
            raise CrossframeError("A design with no outcome has no effects. Name the outcome.")
        if self.effects is None:
            raise CrossframeError("This version has no saved effects. Train it again.")
        column_effects = self.effects[self.effects["name"] == self._resolve_factor_name(self.effects, column)]
        if outcome_class is not None:
            if str(outcome_class) not in outcome.targets:
                suggestion = suggest_name(str(outcome_class), filter(None, outcome.targets))
                hint = suggestion if outcome.targets[0] else "Leave outcome_class out."
                raise CrossframeError(f"There are no effects on {format_value(outcome_class)}. {hint}")
            column_effects = column_effects[column_effects["outcome_class"] == str(outcome_class)]
        return column_effects

    def _resolve_factor_name(self, effects: pd.DataFrame, column: Any) -> str:
        names = effects.drop_duplicates("name").set_index("name")["source"]
        is_interaction = (
            isinstance(column, Sequence) and not isinstance(column, str) and len(column) <= _MAX_INTERACTION_COLUMNS
        )
        candidates = [str(column)]
        if is_interaction:  # A place's name is joined by a comma, and takes precedence over a pair's.
            candidates = [joint.join(order) for joint in (", ", " x ") for order in permutations(map(str, column))]
        for name in [*candidates, *names.index[names.isin(candidates)]]:
            if name in names.index:
                return str(name)
        reason = self.manifest["dropped"].get(candidates[0]) or self.manifest["split"]["uncoded"].get(candidates[0])
        hint = f"It was left out: {reason}." if reason else suggest_name(candidates[0], names.index)
        hint = "Name it in pairs or coordinates." if is_interaction else hint
        raise CrossframeError(f"There are no effects of {format_value(column)}. {hint}")
