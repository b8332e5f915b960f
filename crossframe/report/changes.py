"""Compare two designs of the same table, and keep only the changes that exceed sampling error."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from crossframe.coders.registry import get_coder
from crossframe.parsing.dates import SECONDS_PER_DAY
from crossframe.report.diagnostics import DesignDiagnostics
from crossframe.report.effects.labels import format_values
from crossframe.stats.families import Family
from crossframe.utils.arrays import Floats, safe_divide

_MAX_LISTED_CHANGES = 8
_MIN_RSQ_CHANGE = 0.005
_ALPHA = 0.01  # For each kind of change, over all of its comparisons.
_RANGE_COUNT = 20
_SOURCE_LABELS = {"several": "combinations of columns", "all": "all columns together"}
_SUFFIXES = ("", "_before")
_STATISTICS = ["rows", "observed", "observed_error"]


@dataclass(frozen=True)
class DesignDiff:
    """The differences between two designs.

    `settings` maps each changed setting to its (old, new) values. `added` and `removed` count the output columns by
    source. In the frames, the earlier design's columns have the suffix `_before`. `overall_changes` and `mean_changes`
    are None if the outcomes cannot be compared.
    """

    previous_row_count: int
    settings: dict[str, tuple[Any, Any]]
    added: Counter[str]
    removed: Counter[str]
    rsq_changes: pd.DataFrame
    overall_changes: pd.DataFrame | None
    mean_changes: pd.DataFrame | None


def compare_designs(earlier: DesignDiagnostics, later: DesignDiagnostics, family: Family) -> DesignDiff:
    before, after = earlier.manifest["settings"], later.manifest["settings"]
    overall_changes = mean_changes = None
    if len(earlier.overall) and len(later.overall) and earlier.manifest["outcome"] == later.manifest["outcome"]:
        overall = later.overall.merge(earlier.overall, on="outcome_class", suffixes=_SUFFIXES)
        difference = overall["observed"] - overall["observed_before"]
        error = np.hypot(overall["observed_error"], overall["observed_error_before"])
        overall_changes = overall[difference.abs() > _compute_critical_values(np.inf, len(overall)) * error]
        mean_changes = _find_mean_changes(pd.concat(_iter_matched_buckets(earlier, later)), overall, family)
    return DesignDiff(
        earlier.row_count,
        {name: (before[name], value) for name, value in after.items() if before.get(name, value) != value},
        _count_new_columns(earlier, later),
        _count_new_columns(later, earlier),
        _find_rsq_changes(earlier, later),
        overall_changes,
        mean_changes,
    )


def compute_rsq_changes(earlier: pd.DataFrame, later: pd.DataFrame) -> pd.DataFrame:
    """Return each source's R² in two importance tables, sorted by descending absolute `change`."""
    old, new = (ranking[["source", "rsq"]].dropna() for ranking in (earlier, later))
    merged = new.merge(old, "outer", "source", suffixes=_SUFFIXES)
    change = merged["rsq"].sub(merged["rsq_before"], fill_value=0).abs()
    return merged.assign(change=change).sort_values("change", ascending=False, kind="stable")


def _count_new_columns(reference: DesignDiagnostics, design: DesignDiagnostics) -> Counter[str]:
    """Count by source the output columns of `design` that `reference` lacks. A kept column is its own source."""
    sources = {
        name: _SOURCE_LABELS.get(get_coder(coder).source_scope, source)
        for name, source, coder in design.score_frame[["variable", "source", "coder"]].to_numpy()
    }
    known_names = set(reference.columns)
    return Counter(sources.get(name, name) for name in design.columns if name not in known_names)


def _compute_critical_values(degrees_of_freedom: Any, test_count: int) -> Any:
    return -special.stdtrit(degrees_of_freedom, _ALPHA / 2 / max(test_count, 1))


def _find_rsq_changes(earlier: DesignDiagnostics, later: DesignDiagnostics) -> pd.DataFrame:
    changes = compute_rsq_changes(earlier.importance, later.importance).dropna()
    variance = sum(
        4 * changes[column] * (1 - changes[column]) ** 2 / design.row_count
        for column, design in (("rsq_before", earlier), ("rsq", later))
    )
    limit = np.maximum(_compute_critical_values(np.inf, len(changes)) * np.sqrt(variance), _MIN_RSQ_CHANGE)
    significant: pd.DataFrame = changes[changes["change"] > limit]
    return significant.head(_MAX_LISTED_CHANGES)


def _iter_matched_buckets(earlier: DesignDiagnostics, later: DesignDiagnostics) -> Iterator[pd.DataFrame]:
    """Yield the statistics, in both designs, of the same levels and of the same ranges."""
    assert earlier.effects is not None and earlier.summaries is not None
    assert later.effects is not None and later.summaries is not None
    keys = ["name", "kind", "outcome_class", "level"]
    old, new = (
        table.loc[table["source"].notna() & table["kind"].isin(["levels", "tokens"]), keys + _STATISTICS]
        for table in (earlier.effects, later.effects)
    )
    yield new.merge(old, on=keys, suffixes=_SUFFIXES)
    old_cells, new_cells = (
        dict(iter(table[table["kind"] == "cells"].groupby("name"))) for table in (earlier.summaries, later.summaries)
    )
    date_names = set(later.effects.loc[later.effects["kind"] == "dates", "name"])
    for name in (name for name in new_cells if name in old_cells):
        yield _match_ranges(old_cells[name], new_cells[name], name in date_names).assign(name=name, kind="ranges")


def _match_ranges(old: pd.DataFrame, new: pd.DataFrame, is_date: bool) -> pd.DataFrame:
    """Merge both designs' cells of one input into the same ranges, which hold similar numbers of their rows."""
    cells = pd.concat([old, new], keys=[True, False], names=["is_earlier"]).reset_index("is_earlier")
    exponent = int(cells["exponent"].max())
    positions = cells["position"].to_numpy() // 10 ** (exponent - cells["exponent"].to_numpy())
    row_counts = cells["rows"].groupby(positions).sum()
    quantile_indices = (row_counts.cumsum() - row_counts / 2) * _RANGE_COUNT // max(row_counts.sum(), 1)
    starts = quantile_indices.drop_duplicates().index.to_numpy()[1:]
    labels = _format_ranges([float(f"{start:.0f}e{exponent}") for start in starts], is_date)
    indices = np.where(np.isnan(positions), len(labels), np.searchsorted(starts, positions, "right"))
    cells = cells.assign(level=np.array([*labels, "missing"])[indices]).reset_index(drop=True)
    earlier, later = (_merge_cells(cells[cells["is_earlier"] == is_earlier]) for is_earlier in (True, False))
    return later.merge(earlier, on=["outcome_class", "level"], suffixes=_SUFFIXES)


def _format_ranges(edges: list[float], is_date: bool) -> list[str]:
    """Label the ranges between `edges`, which are in days for a date. Each includes its lower edge."""
    if not edges:
        return ["not missing"]
    if is_date:
        texts = list(format_values([edge * SECONDS_PER_DAY for edge in edges], "elapsed").values())
    else:
        texts = [f"{edge:,.15g}" if abs(edge) >= 10_000 else f"{edge:.15g}" for edge in edges]
    above, below = ("on or after", "before") if is_date else ("at least", "under")
    middle = [f"{above} {start} and {below} {stop}" for start, stop in pairwise(texts)]
    return [f"{below} {texts[0]}", *middle, f"{above} {texts[-1]}"]


def _merge_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the statistics of each `level`, whose variance is that within its cells plus that between them."""
    keys, cells = ["outcome_class", "level"], cells.assign(total=cells["observed"] * cells["weight"])
    totals = cells.groupby(keys, dropna=False)[["total", "weight"]].transform("sum")
    deviations = cells["observed"] - safe_divide(totals["total"], totals["weight"])
    squares = cells["weight"] ** 2 * (cells["observed_error"] ** 2 + safe_divide(deviations**2, cells["rows"]))
    sums = cells.assign(squares=squares).groupby(keys, dropna=False)[["rows", "total", "weight", "squares"]].sum()
    return sums.assign(
        observed=safe_divide(sums["total"], sums["weight"]),
        observed_error=safe_divide(np.sqrt(sums["squares"]), sums["weight"]),
    )[_STATISTICS].reset_index()


def _find_mean_changes(buckets: pd.DataFrame, overall: pd.DataFrame, family: Family) -> pd.DataFrame:
    """Return each factor's bucket whose mean changed most significantly, both outright and against the overall mean."""
    buckets = buckets[(buckets["rows"] > 1) & (buckets["rows_before"] > 1)].reset_index(drop=True)
    totals = buckets[["outcome_class"]].merge(overall, "left", "outcome_class")

    def get_pair(table: pd.DataFrame, column: str) -> Floats:
        return table[[f"{column}_before", column]].to_numpy(np.float64).T

    rows, means, overall_means = get_pair(buckets, "rows"), get_pair(buckets, "observed"), get_pair(totals, "observed")
    overall_variances = get_pair(totals, "observed_error") ** 2
    # A small bucket can have no variance by chance, so take the larger of its two, and add one typical row's.
    row_variance = (get_pair(buckets, "observed_error") ** 2 * rows).max(axis=0) + (
        overall_variances * get_pair(totals, "rows") / rows
    ).max(axis=0)
    variance = row_variance * (1 / rows).sum(axis=0)
    expected = family.apply_inverse_link(
        family.apply_link(means[0]) + np.diff(family.apply_link(overall_means), axis=0)[0]
    )
    shift_variance = safe_divide(overall_variances, family.compute_mean_derivative(overall_means) ** 2).sum(axis=0)
    z_scores = np.minimum(
        safe_divide(np.abs(means[1] - means[0]), np.sqrt(variance)),
        safe_divide(
            np.abs(means[1] - expected),
            np.sqrt(variance + family.compute_mean_derivative(expected) ** 2 * shift_variance),
        ),
    )
    is_significant = z_scores > _compute_critical_values(rows.min(axis=0, initial=np.inf) - 1, len(buckets))
    changes: pd.DataFrame = buckets.assign(z=z_scores)[is_significant].sort_values("z", ascending=False)
    return changes.drop_duplicates("name").head(_MAX_LISTED_CHANGES)
