"""Counts, amounts, survival and several outcomes, on partitions and at the gate."""

import numpy as np
import pandas as pd
import pytest
from helpers import SETTINGS_BY_KIND, make_policies_table

import crossframe as cf
from crossframe import flows

pytestmark = pytest.mark.usefixtures("server")


@pytest.mark.parametrize("kind", SETTINGS_BY_KIND)
def test_partitions_match_in_memory_design(kind, store, tmp_path):
    table = make_policies_table(kind)[0].assign(fold=np.arange(3000) % 4).sort_values("region", ignore_index=True)
    settings = SETTINGS_BY_KIND[kind] | {"split": "given", "split_by": "fold"}
    for index in range(3):
        table[1000 * index : 1000 * (index + 1)].to_parquet(tmp_path / f"{index}.parquet")
    version = flows.train(tmp_path / "*.parquet", store=store, **settings)
    pd.testing.assert_frame_equal(version.cross_frame, cf.design(table, **settings).cross_frame, atol=1e-8)
    assert list(version.outcome) == ["y", "years"]


@pytest.mark.parametrize("kind", SETTINGS_BY_KIND)
def test_gate_promotes_new_rows_and_rejects_shuffled_outcomes(kind, store):
    def retrain_on(*tables):
        return flows.retrain(pd.concat(tables, ignore_index=True), name="plan", store=store, **SETTINGS_BY_KIND[kind])

    first, second, third = (make_policies_table(kind, seed=seed)[0] for seed in range(3))
    retrain_on(first)
    version = retrain_on(first, second)
    assert (version.is_current, "new rows" in version.entry.reason) == (True, True)
    third[["y", "years"]] = third[["y", "years"]].to_numpy()[::-1]
    assert retrain_on(first, second, third.astype(first.dtypes)).entry.status == "rejected"


def test_cli_and_report_support_exposure_and_multiple_outcomes(run, tmp_path):
    make_policies_table("count")[0].to_csv(tmp_path / "claims.csv", index=False)
    assert "count, per 'years'" in run("train claims.csv --outcome y --kind count --exposure years --store store")
    assert "Mean y per years: 1.089 overall" in (tmp_path / cf.Store("store").get("claims").report_path).read_text()
    run("train claims.csv --outcome y --outcome years --coders quantile --quantiles 0.25,0.75 --store store")
    assert "region_quantile_75_years" in cf.Store("store").get("claims").plan.columns
