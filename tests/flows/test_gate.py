"""The retrain flow applies the gate's decisions. The gate's logic is tested in tests/unit/gate."""

from pathlib import Path

from helpers import concat_frames, make_late_label_table, make_sales_table

import crossframe as cf
from crossframe.registry.state import ReasonCode


def test_retrain_holds_bad_load_and_promotes_corrected_load(retrain, store):
    old = make_sales_table(2000)
    retrain(old)
    held = retrain(concat_frames(old, old))
    assert (held.is_current, held.entry.status, held.entry.reason_code) == (False, "held", ReasonCode.ROWS_DUPLICATED)
    assert held.entry.reason in Path(held.report_path).read_text()
    assert retrain(concat_frames(old, make_sales_table(400, seed=1))).is_current
    assert cf.Store(store).get("plan@1").entry.forward_rows == 400


def test_cross_frame_keeps_index_of_mature_rows(retrain, run):
    table = make_late_label_table(5, "zero").drop(columns="known").sample(frac=1, random_state=0)
    version = retrain(table, label_delay="60D")
    assert version.cross_frame.index.tolist() == table.index[table.index < 1200].tolist()
    assert version.outcome["y"].equals(table["y"].loc[version.cross_frame.index])
    make_late_label_table(6, "zero").drop(columns="known").to_csv("orders.csv", index=False)
    assert "on 400 new rows" in run("retrain orders.csv --outcome y --name plan --store store --label-delay 60D")
