"""Rank derived columns and their source columns."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd

from crossframe.coders.registry import get_coder


class DropColumnImportance(TypedDict):
    """A source column's drop-column importance, as plain data for manifests and pickles.

    `adds` is the R² lost by dropping the column. If that is significant, `partners` lists the other columns of its
    recommended pairs and formulas, and `significance` is the smallest p-value of those. A column has a
    `conditional_significance` if it is recommended only given the others. Of a group of duplicate columns, the first
    has the R² lost by dropping them all as `group_adds`, and the others name it as `duplicate_of`.
    """

    adds: float
    partners: list[str]
    significance: float
    conditional_significance: NotRequired[float]
    group_adds: NotRequired[float]
    duplicate_of: NotRequired[str]


def sort_by_score(score_frame: pd.DataFrame) -> pd.DataFrame:
    return score_frame.sort_values(["recommended", "rsq"], ascending=False, kind="stable")


def rank_sources(score_frame: pd.DataFrame) -> pd.DataFrame:
    """Rank sources by their best derived column, so that nonlinear effects count.

    `significance` is Bonferroni-corrected for the source's number of derived columns.
    """
    multi_source_coders = [name for name in score_frame["coder"].unique() if get_coder(name).source_scope != "one"]
    eligible_scores = score_frame[~score_frame["leaks"] & ~score_frame["coder"].isin(multi_source_coders)]
    ranked = sort_by_score(eligible_scores)
    by_source = ranked.groupby("source", sort=False)
    source_scores = by_source.agg(
        variable=("variable", "first"), rsq=("rsq", "first"), recommended=("recommended", "any")
    )
    source_scores.insert(2, "significance", (by_source["significance"].min() * by_source.size()).clip(upper=1))
    return source_scores.reset_index()


def compute_importance(
    score_frame: pd.DataFrame, drop_column_importance: Mapping[str, DropColumnImportance]
) -> pd.DataFrame:
    """Rank sources by the greater of their marginal R² and their drop-column importance."""
    source_scores = rank_sources(score_frame).set_index("source")
    source_scores = source_scores.reindex(
        pd.Index(dict.fromkeys([*source_scores.index, *drop_column_importance]), name="source")
    )
    entries = [
        drop_column_importance.get(source, DropColumnImportance(adds=np.nan, partners=[], significance=1))
        for source in source_scores.index
    ]
    partner_counts = np.array([len(entry["partners"]) for entry in entries])
    interaction_p_values = np.where(
        partner_counts, partner_counts * np.array([entry["significance"] for entry in entries]), np.nan
    )
    conditional_p_values = np.array([entry.get("conditional_significance", np.nan) for entry in entries], np.float64)
    joint_p_values = np.fmin(interaction_p_values, conditional_p_values)
    originals = [
        drop_column_importance[entry["duplicate_of"]] if "duplicate_of" in entry else entry for entry in entries
    ]
    ranked = source_scores.assign(
        significance=np.minimum(np.fmin(source_scores["significance"], joint_p_values), 1),
        recommended=source_scores["recommended"].eq(True) | (partner_counts > 0),
        adds=np.array([entry["adds"] for entry in entries], np.float64),
        together_with=[", ".join(entry["partners"]) for entry in entries],
        conditional=~np.isnan(conditional_p_values),
        duplicate_of=[entry.get("duplicate_of", "") for entry in entries],
        group_adds=np.array([entry.get("group_adds", entry["adds"]) for entry in originals], np.float64),
    )
    order = np.lexsort([-np.fmax(ranked["rsq"], ranked["group_adds"]), ~ranked["recommended"]])
    return ranked.iloc[order].reset_index()


def merge_duplicate_sources(importance: pd.DataFrame) -> pd.DataFrame:
    """Keep one row of `importance` for each group of duplicate columns, with the group's `adds`, for display."""
    is_original = importance["duplicate_of"] == ""
    duplicates = importance[~is_original].groupby("duplicate_of")["source"].agg(", ".join).to_dict()
    originals = importance[is_original]
    return originals.assign(
        adds=originals["group_adds"], duplicates=[duplicates.get(source, "") for source in originals["source"]]
    )
