"""Choose the factors and the classes that the report shows."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from crossframe.report.diagnostics import DesignDiagnostics
from crossframe.report.views import EffectRows, EffectView, build_view, compute_abs_z_scores, rank_targets
from crossframe.table.outcome import Outcome

_MAX_COLUMNS = 48
_MAX_COMBINATIONS = 12
_MAX_VIEWS = 400  # Bounds the page's size. Further classes get one line in each panel.
_MAX_LEVELS = 12
_Z_THRESHOLD = 3.5


@dataclass(frozen=True)
class Panel:
    """One factor's `views`, strongest first, and the row of the largest effect on each of the `remaining_targets`."""

    name: str
    source: str | None
    views: list[EffectView]
    remaining_targets: list[Any]


def build_panels(diagnostics: DesignDiagnostics, outcome: Outcome) -> tuple[list[Panel], list[Panel]]:
    """Return the panels of the maps and the most important columns, and of the most significant pairs and formulas.

    Each column gets a panel for its primary factor. Its other factors, such as date parts, get one if significant.
    """
    if diagnostics.effects is None or diagnostics.effects.empty:
        return [], []
    sources = diagnostics.importance["source"].head(_MAX_COLUMNS).tolist()
    by_source: dict[str, list[list[EffectRows]]] = {source: [] for source in sources}
    places: list[list[EffectRows]] = []
    combinations: list[list[EffectRows]] = []
    is_shown = diagnostics.effects["source"].isin(sources) | diagnostics.effects["source"].isna()
    for _, effects in diagnostics.effects[is_shown].groupby("name", sort=False):
        targets = rank_targets(effects)
        if pd.isna(source := targets[0]["source"][0]):
            (places if targets[0]["kind"][0] == "places" else combinations).append(targets)
        elif not by_source[source] or any(compute_abs_z_scores(rows).max() > _Z_THRESHOLD for rows in targets):
            by_source[source].append(targets)
    columns = [*places, *(targets for factors in by_source.values() for targets in factors)]
    combinations = _select_combinations(combinations, diagnostics)
    view_count = max(_MAX_VIEWS // (len(columns) + len(combinations) or 1), 1)

    def build_panel(targets: list[EffectRows]) -> Panel:
        name, source = targets[0]["name"][0], targets[0]["source"][0]
        return Panel(
            name,
            None if pd.isna(source) else source,
            [build_view(rows, outcome, diagnostics.overall_means, _MAX_LEVELS) for rows in targets[:view_count]],
            [rows[compute_abs_z_scores(rows).argmax()] for rows in targets[view_count:]],
        )

    return list(map(build_panel, columns)), list(map(build_panel, combinations))


def _select_combinations(factors: list[list[EffectRows]], diagnostics: DesignDiagnostics) -> list[list[EffectRows]]:
    """Return the most significant pairs and formulas. Pairs that differ only by duplicate columns count as one."""
    originals = dict(zip(diagnostics.importance["source"], diagnostics.importance["duplicate_of"], strict=True))
    distinct: dict[frozenset[str], list[EffectRows]] = {}
    for targets in sorted(factors, key=lambda items: -sum((compute_abs_z_scores(rows) ** 2).sum() for rows in items)):
        columns = targets[0]["name"][0].split(" x ")
        distinct.setdefault(frozenset(originals.get(column) or column for column in columns), targets)
    return list(distinct.values())[:_MAX_COMBINATIONS]
