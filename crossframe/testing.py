"""Contract checks that all built-in coders pass, for testing custom coders.

`check_coder` runs every check. `CHECKS` lists them, each a function of the coder, for `pytest.mark.parametrize`.
"""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from crossframe.coders.base import RATE_KINDS, SUPERVISED_KINDS
from crossframe.coders.registry import get_coder
from crossframe.pipeline.design import design
from crossframe.pipeline.result import Result
from crossframe.plan.backends.arrays import apply_plan
from crossframe.serving.plan import load_plan
from crossframe.settings import Kind
from crossframe.table.frame_adapter import FrameAdapter

__all__ = ["CHECKS", "check_coder"]

# A custom coder, or the name of a built-in one.
_CoderUnderTest = Callable[..., Any] | str

# Explicit inputs that replace the searches, whose results may legitimately depend on any row's outcome.
_EXPLICIT_SEARCH_SETTINGS: dict[str, Any] = {
    "pairs": [("shop", "size")],
    "max_pairs": 0,
    "formulas": {"slope": "size / depth"},
    "max_formulas": 0,
    "text": "note",
    "tags": "note",
    "coordinates": [("size", "depth")],
}


def _check_outcome_kinds(coder: _CoderUnderTest) -> None:
    """Values are finite for every supported outcome kind, including on unseen levels and out-of-range numbers."""
    new_rows = pd.DataFrame({"shop": ["unseen", None, "s1"], "size": [1e6, np.nan, -np.inf], "sold": None})
    new_rows = new_rows.assign(depth=[0, 1e6, np.nan], note=["unseen", "", "a|b"])
    for kind in _get_supported_kinds(coder):
        result = _design_with_coder(coder, _make_table(kind), kind)
        assert len(result.plan.columns) > 0, f"no columns for a {kind} outcome"
        assert np.isfinite(result.cross_frame).all(axis=None), f"non-finite cross-frame for a {kind} outcome"
        assert np.isfinite(result.plan.prepare(new_rows)).all(axis=None), f"non-finite new values for a {kind} outcome"


def _check_determinism(coder: _CoderUnderTest) -> None:
    """The same inputs give the same values."""
    _assert_close(_compute_cross_frame(coder), _compute_cross_frame(coder), "two runs differ")


def _check_row_order(coder: _CoderUnderTest) -> None:
    _assert_close(
        _compute_cross_frame(coder),
        _compute_cross_frame(coder, lambda table: table[::-1]).sort_index(),
        "the order of rows matters",
    )


def _check_level_names(coder: _CoderUnderTest) -> None:
    renamed = _compute_cross_frame(coder, lambda table: table.assign(shop=table["shop"].str[::-1]))
    _assert_close(np.sort(_compute_cross_frame(coder), axis=1), np.sort(renamed, axis=1), "the names of levels matter")


def _check_weights(coder: _CoderUnderTest) -> None:
    """Scaling all weights by a constant does not change the values."""
    _assert_close(
        _compute_cross_frame(coder),
        _compute_cross_frame(coder, lambda table: table.assign(w=table["w"] * 1000)),
        "the scale of weights matters",
    )


def _check_no_outcome_leak(coder: _CoderUnderTest) -> None:
    """A row's outcome does not leak into its own values, for example through state kept between calls."""
    changed = _compute_cross_frame(
        coder, lambda table: table.assign(y=table["y"].where(table["fold"] > 0, table["y"].iloc[-1]))
    )
    in_first_fold = _make_table()["fold"] == 0
    _assert_close(
        _compute_cross_frame(coder)[in_first_fold], changed[in_first_fold], "a fold's outcomes leak into its own values"
    )


def _check_saved_plan(coder: _CoderUnderTest) -> None:
    plan = _design_with_coder(coder, _make_table(_get_supported_kinds(coder)[0])).plan
    table = FrameAdapter(_make_table())
    with tempfile.TemporaryDirectory() as directory:
        plan.save(f"{directory}/plan.json")
        _assert_close(
            apply_plan(plan, table), apply_plan(load_plan(f"{directory}/plan.json"), table), "the saved plan differs"
        )


CHECKS = (
    _check_outcome_kinds,
    _check_determinism,
    _check_row_order,
    _check_level_names,
    _check_weights,
    _check_no_outcome_leak,
    _check_saved_plan,
)


def check_coder(coder: _CoderUnderTest) -> None:
    """Check that a coder satisfies the same contract as the built-in coders.

    Parameters
    ----------
    coder : callable or str
        A custom coder, or the name of a built-in one.

    Raises
    ------
    AssertionError
        At the first of `CHECKS` that fails.

    Examples
    --------
    >>> from crossframe.testing import check_coder
    >>> check_coder(lambda name, x, y, weights: y.groupby(x).transform("median"))
    """
    for check in CHECKS:
        check(coder)


def _make_table(kind: str = "numeric") -> pd.DataFrame:
    rng = np.random.default_rng(0)
    row_count = 300
    shop, size = rng.geometric(0.2, row_count), rng.normal(size=row_count)
    y = np.sin(shop) + size + rng.normal(size=row_count)
    exposure, count = np.exp(np.cos(np.arange(row_count))), np.floor(np.exp(y))
    outcomes: dict[str, dict[str, Any]] = {
        "numeric": {"y": y},
        "multioutput": {"y": y, "other": y**2},
        "binary": {"y": y > 0},
        "multiclass": {"y": np.array(list("abc"))[np.searchsorted([-1, 1], y)]},
        "count": {"y": count, "exposure": exposure},
        "amount": {"y": count * exposure},
        "survival": {"y": y > 0, "duration": exposure},
    }
    return pd.DataFrame(
        {
            "shop": [f"s{code}" if code != 4 else None for code in shop],
            "size": np.where(rng.random(row_count) < 0.1, np.nan, size),
            "sold": pd.to_datetime(rng.integers(20_000, 20_400, row_count), unit="D"),
            "depth": np.sin(np.arange(row_count)),
            "note": [f"n{code}|m{row % 7}" for row, code in enumerate(shop)],
            "w": rng.uniform(0.5, 2, row_count),
            "fold": np.arange(row_count) % 5,
            **outcomes[kind],
        }
    )


def _get_supported_kinds(coder: _CoderUnderTest) -> list[Kind]:
    definition = get_coder(str(coder))
    return [kind for kind in SUPERVISED_KINDS if kind in definition.default_for + definition.optional_for]


def _design_with_coder(coder: _CoderUnderTest, table: pd.DataFrame, kind: Kind = "none") -> Result:
    settings: dict[str, Any] = (
        {"coders": [coder]} if isinstance(coder, str) else {"coders": [], "custom_coders": {"tested": coder}}
    )
    definition = get_coder(str(coder))
    search_settings = {
        name: value
        for name, value in _EXPLICIT_SEARCH_SETTINGS.items()
        if name in definition.setting_names and definition.source_scope != "all"
    }
    settings |= search_settings
    settings["exclude"] = [] if search_settings else ["depth", "note"]
    settings |= {name: name for name in ("exposure", "duration") if name in table}
    if kind in RATE_KINDS:
        settings["kind"] = kind
    outcome_columns = [name for name in ("y", "other") if name in table]
    return design(table, outcome_columns, weights="w", split="given", split_by="fold", **settings)


def _compute_cross_frame(
    coder: _CoderUnderTest, transform: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame.copy
) -> Any:
    return _design_with_coder(coder, transform(_make_table(_get_supported_kinds(coder)[0]))).cross_frame


def _assert_close(expected: Any, actual: Any, message: str) -> None:
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9, err_msg=message)
