import numpy as np
import pytest
from helpers import compute_level_mean, make_noise_table

import crossframe as cf


def test_constant_custom_coder_is_centered_to_exactly_zero():
    custom_coders = {"c": lambda name, x, y, weights: np.full(len(y), y.mean())}
    result = cf.design(make_noise_table(60, 40), "y", split="leave_one_out", custom_coders=custom_coders)
    assert not result.cross_frame["x_c"].any()


def test_audit_detects_leave_one_out_impact_leak():
    with pytest.raises(cf.LeakError, match=r"x_impact.*within a level.*5 to 10 folds") as exc_info:
        cf.design(make_noise_table(2000, 5), "y", split="leave_one_out", coders=["impact"])
    assert exc_info.value.columns == ["x_impact"]


@pytest.mark.parametrize("level_count", [2, 5, 60])
def test_audit_passes_leak_free_coder_with_signal(level_count):
    table = make_noise_table(600, level_count)
    table["y"] += table["x"] == "v1"
    assert not cf.design(table, "y", custom_coders={"mean": compute_level_mean}).score_frame["leaks"].any()


def test_audit_covers_built_in_coders_above_max_safe_folds():
    with pytest.raises(cf.LeakError, match="x_impact"):
        cf.design(make_noise_table(1000, 5), "y", folds=1000, coders=["impact"])


def test_audit_ignores_k_fold_correlation_below_min_rsq(monkeypatch):
    def has_leaks():
        uncentered_settings = {
            "custom_coders": {"c": lambda name, x, y, weights: np.full(len(y), y.mean())},
            "center_custom": False,
        }
        result = cf.design(
            make_noise_table(20_000, 3),
            "y",
            split="random",
            folds=80,
            coders=[],
            allow_leaks=True,
            **uncentered_settings,
        )
        return result.score_frame["leaks"].any()

    assert not has_leaks()
    monkeypatch.setattr("crossframe.pipeline.audit._MIN_RSQ", 0)
    assert has_leaks()
