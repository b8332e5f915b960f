"""Tabulate a linear model on `adjusted` codes as a base rate and one relativity per level or range."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa

from crossframe.errors import CrossframeError, format_list, format_value
from crossframe.parsing.levels import Levels, format_level
from crossframe.plan.backends.arrays import sum_terms
from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import BasisKey, BinBasis, LevelBasis, WordBasis
from crossframe.plan.features import Feature, Lookup
from crossframe.plan.spec import PlanSpec
from crossframe.prediction.model import Model
from crossframe.prediction.predictors import LinearPredictor
from crossframe.report.effects.labels import MISSING_LABEL, format_values
from crossframe.table.inputs import EncodedColumns, Input
from crossframe.utils.arrays import Floats

_BASE_LABEL, _OTHER_LABEL = "(base rate)", "(other)"
_COLUMNS = ["column", "level", "low", "high", "contains", "relativity", "exposure", "rows"]
_SETTINGS_HINT = 'Train with model="linear" and coders=["adjusted"].'


def build_rating_table(model: Model, summaries: pd.DataFrame) -> pd.DataFrame:
    """Return the table of `EffectsMixin.rating_table`. `summaries` has the exposure by bucket."""
    plan, predictor = model.plan, _get_linear_predictor(model)
    inputs = {input_.name: input_ for input_ in plan.inputs}
    log_base, blocks = float(predictor.intercepts[0]), []
    for index, feature in enumerate(plan.features):
        tables = [_tabulate_input(plan, feature, inputs[name], summaries) for name in feature.inputs]
        center, slope = (0.0, 1.0) if feature.scaling is None else feature.scaling[0]
        for table in tables:
            table["code"] *= slope
        tables[0].loc[tables[0]["contains"].isna(), "code"] -= center * slope
        limits = np.clip(feature.bounds or (-np.inf, np.inf), predictor.low[index], predictor.high[index])
        _clip_codes(tables, limits, feature)
        for table in tables:
            log_relativities = predictor.coefficients[0, index] * table["code"]
            base_level = float(log_relativities[table["exposure"].idxmax()])
            log_base += base_level
            blocks.append(table.assign(relativity=np.exp(log_relativities - base_level * table["contains"].isna())))
    totals = summaries[summaries["kind"] == "overall"].iloc[0]
    base = {"column": _BASE_LABEL, "level": "", "relativity": np.exp(log_base)}
    base |= {"exposure": totals["weight"], "rows": totals["rows"]}
    return pd.concat([pd.DataFrame([base]), *blocks], ignore_index=True)[_COLUMNS].astype({"rows": "Int64"})


def _get_linear_predictor(model: Model) -> LinearPredictor:
    kind, ensemble = model.plan.outcome.kind, model.ensemble
    if kind not in ("count", "amount", "survival", "binary"):
        raise CrossframeError(
            f'The effects on a {kind} outcome do not multiply. For a rating table, set kind="count" or kind="amount".'
        )
    predictors = [ensemble.predictors[index] for part in ensemble.parts for index in part.indices]
    if len(predictors) != 1 or not isinstance(predictors[0], LinearPredictor):
        name = format_value(ensemble.summary["name"])
        raise CrossframeError(f"The model {name} is not a product of relativities. {_SETTINGS_HINT}")
    if other_coders := sorted({feature.coder for feature in model.plan.features} - {"adjusted"}):
        raise CrossframeError(f"The model uses the coders {format_list(other_coders)}. {_SETTINGS_HINT}")
    return predictors[0]


def _clip_codes(tables: Sequence[pd.DataFrame], limits: Floats, feature: Feature) -> None:
    """Clip as the plan and the model do. They clip the sum of a date's parts, which no part's table can show."""
    if len(tables) == 1:
        is_level = tables[0]["contains"].isna()
        tables[0].loc[is_level, "code"] = tables[0]["code"].clip(*limits)
    elif (
        sum(table["code"].min() for table in tables) < limits[0]
        or sum(table["code"].max() for table in tables) > limits[1]
    ):
        raise CrossframeError(
            f"The plan clips some combinations of the parts of {format_list(feature.columns)}, so no product equals "
            "its predictions. Name it in exclude, and add the parts that you rate by as columns."
        )


def _tabulate_input(plan: PlanSpec, feature: Feature, input_: Input, summaries: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each set of values that share a `code`: the sum of the input's terms in `feature`."""
    terms = [term for term in feature.terms if isinstance(term, Lookup) and term.basis.inputs == (input_.name,)]
    tables = {term.basis.kind: term.table[0] for term in terms}
    blocks: list[pd.DataFrame] = []

    def get_exposure(kind: str) -> pd.DataFrame:
        rows = summaries[(summaries["name"] == input_.name) & (summaries["kind"] == kind)]
        return pd.DataFrame({"exposure": rows["weight"].to_numpy(), "rows": rows["rows"].to_numpy()})

    level_basis, bin_basis, word_basis = (
        plan.axes[BasisKey(kind, input_.name)] if kind in tables else None for kind in ("levels", "bins", "words")
    )
    level_numbers, level_exposure = np.empty(0), pd.DataFrame({"exposure": [], "rows": []})
    if isinstance(level_basis, LevelBasis):
        levels, level_exposure = level_basis.levels, get_exposure("levels")
        if input_.type != "text":
            level_numbers = levels.cast(pa.float64()).to_numpy(zero_copy_only=False)
        columns = EncodedColumns(
            len(levels), {input_.name: level_numbers}, {input_.name: Levels(np.arange(len(levels)), levels)}
        )
        codes = sum_terms(replace(feature, terms=tuple(terms)), BucketIndex(columns, plan.axes.__getitem__), None)
        block = level_exposure[:-1].assign(level=_format_levels(levels, input_), code=codes)
        blocks.append(block if input_.type == "text" else block.assign(low=level_numbers, high=level_numbers))
        blocks[0] = blocks[0].sort_values("level" if input_.type == "text" else "low")
    unseen_code = tables["levels"][-1] if "levels" in tables else 0.0
    if isinstance(bin_basis, BinBasis):
        # A listed level has its own row, so a range's row covers the other values.
        bins = np.where(np.isnan(level_numbers), bin_basis.size - 1, np.searchsorted(bin_basis.edges, level_numbers))
        exposure = get_exposure("bins").sub(level_exposure[: len(bins)].groupby(bins).sum(), fill_value=0)
        edges = [-np.inf, *bin_basis.edges.tolist(), np.inf]
        block = exposure.assign(
            level=[*_iter_range_labels(bin_basis.edges.tolist(), input_), MISSING_LABEL],
            low=[*edges[:-1], np.nan],
            high=[*edges[1:], np.nan],
            code=tables["bins"] + unseen_code,
            exposure=exposure["exposure"] * (exposure["rows"] > 0),
        )
        blocks.append(block[:-1] if np.isnan(level_numbers).any() else block)
    else:
        exposure = level_exposure[-1:] if len(level_exposure) else pd.DataFrame({"exposure": [0.0], "rows": [0]})
        blocks.append(exposure.assign(level=_OTHER_LABEL, code=unseen_code))
    if isinstance(word_basis, WordBasis):
        blocks.append(pd.DataFrame({"level": _OTHER_LABEL, "contains": word_basis.substrings, "code": tables["words"]}))
    table = pd.concat(blocks, ignore_index=True).reindex(columns=[*_COLUMNS, "code"])
    return table.assign(column=input_.column if input_.is_primary else input_.name).astype({"contains": object})


def _format_levels(levels: pa.Array, input_: Input) -> list[str]:
    values = levels.to_pylist()
    if input_.part:
        values = list(map(format_values(sorted({*values} - {None}), input_.part).get, values))
    return [format_level(value) or MISSING_LABEL for value in values]


def _iter_range_labels(edges: list[float], input_: Input) -> Iterator[str]:
    if input_.part == "elapsed":
        texts = [str(np.datetime64(int(edge), "s")).replace("T", " ") for edge in edges]
    else:
        texts = [f"{edge:.8g}" for edge in edges]
    for low, high in pairwise(["", *texts, ""]):
        yield " ".join(filter(None, [low and f"over {low}", high and f"up to {high}"])) or "(any)"
