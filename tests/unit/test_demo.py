import numpy as np

from crossframe import demo


def test_demo_k_fold_has_no_significant_column():
    scores = demo.run_k_fold_demo(0).result.score_frame
    assert len(scores) == 4
    assert scores[["significance", "naive_significance"]].min(axis=None) > 0.05


def test_demo_leave_one_out_leaks_through_the_constant_coder():
    demo_result = demo.run_leave_one_out_demo(0)
    scores, y = demo_result.result.score_frame.set_index("variable"), demo_result.outcome
    assert scores.loc["x_constant", "rsq"] > 0.999
    np.testing.assert_allclose(
        y.sum() - 99 * demo_result.result.cross_frame["x_constant"], y, atol=99 * demo.NOISE_SCALE
    )
    assert scores.drop("x_constant")[["significance", "naive_significance"]].min(axis=None) > 0.05
    assert list(scores.index[scores["leaks"]]) == ["x_constant"]
    assert demo_result.fitted_rsq > 0.999
    assert demo_result.test_skill < 0.01


def test_demo_defaults_prevent_leak():
    demo_result = demo.run_centered_demo(0)
    assert "LeakError" in demo_result.conclusion
    assert demo_result.result.score_frame["rsq"].max() < 0.05
    assert not demo_result.result.score_frame[["leaks", "recommended"]].any(axis=None)
