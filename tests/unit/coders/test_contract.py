"""The contract that every coder must satisfy."""

import numpy as np
import pytest
from helpers import compute_level_mean, make_mixed_table

import crossframe as cf
from crossframe import testing
from crossframe.coders.registry import BUILT_IN_CODERS


@pytest.mark.parametrize("kind", ["numeric", "binary", "multiclass"])
@pytest.mark.parametrize(
    "settings", [{}, {"scale": True, "rare_significance": 0.3, "custom_coders": {"mean": compute_level_mean}}]
)
def test_row_outcome_does_not_leak_into_own_values(kind, settings):
    table = make_mixed_table(kind=kind).assign(fold=np.arange(600) % 5)
    changed = table.copy()
    changed.loc[7, "y"] = 1e6 if kind == "numeric" else table["y"][table["y"] != table["y"][7]].iloc[0]
    before, after = (
        cf.design(variant, "y", split="given", split_by="fold", pairs=[("colour", "size")], **settings).cross_frame
        for variant in (table, changed)
    )
    common_columns = before.columns.intersection(after.columns)
    assert all("_x_" in name for name in before.columns.symmetric_difference(after.columns))
    assert (before.loc[7, common_columns] == after.loc[7, common_columns]).all()
    assert (before.loc[8, common_columns] != after.loc[8, common_columns]).any()


def test_singleton_class_does_not_leak_into_own_row():
    table = make_mixed_table(kind="multiclass").assign(fold=np.arange(600) % 5)
    before, after = (
        cf.design(variant, "y", split="given", split_by="fold", max_pairs=0).cross_frame.loc[7]
        for variant in (table, table.assign(y=table["y"].mask(table.index == 7, "z")))
    )
    np.testing.assert_allclose(after[before.index], before, atol=1e-12)


@pytest.mark.parametrize("check", testing.CHECKS)
@pytest.mark.parametrize("coder", [*(coder.name for coder in BUILT_IN_CODERS), compute_level_mean])
def test_coder_passes_contract_check(coder, check):
    check(coder)


def test_check_coder_rejects_row_order_dependence():
    with pytest.raises(AssertionError, match="order of rows"):
        testing.check_coder(lambda name, x, y, weights: y.groupby(x).transform("first"))
