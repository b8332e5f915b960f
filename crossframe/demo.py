"""vtreat's experiment: three leaky coders on a table of pure noise. See docs/leak.md."""

import io
import textwrap
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from statsmodels.regression.linear_model import OLS
from statsmodels.tools import add_constant

from crossframe.errors import LeakError
from crossframe.pipeline.design import design
from crossframe.pipeline.result import Result

ROW_COUNT = 100
NOISE_SCALE = 0.001


@dataclass(frozen=True)
class DemoResult:
    """One design, and a model fitted on its cross-frame. Skill is 1 - MSE / the training mean's MSE."""

    title: str
    result: Result
    outcome: "pd.Series[float]"
    regression_summary: str
    fitted_rsq: float
    test_skill: float
    conclusion: str

    def __str__(self) -> str:
        scores = self.result.score_frame[
            ["variable", "rsq", "naive_significance", "significance", "leaks", "recommended"]
        ]
        model = f"OLS: R² {self.fitted_rsq:.4f} on the cross-frame, skill {self.test_skill:.3f} on new rows."
        table = scores.to_string(index=False, float_format="{:.4g}".format)
        return f"{self.title}\n\n{table}\n\n{model}\n{textwrap.fill(self.conclusion, 100)}"


def make_noise_table(row_count: int, rng: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame(
        {"x": [f"level{level}" for level in rng.integers(ROW_COUNT, size=row_count)], "y": rng.normal(size=row_count)}
    )


def make_leaky_coders(seed: int) -> dict[str, Any]:
    """Return coders for the mean of y, the level's mean and their difference, each plus small uniform noise."""
    rng = np.random.default_rng(seed)

    def add_noise(compute_scores: Any) -> Any:
        return lambda name, x, y, weights: compute_scores(x, y) + NOISE_SCALE * rng.random(len(y))

    return {
        "constant": add_noise(lambda x, y: y.mean()),
        "conditional": add_noise(lambda x, y: y.groupby(x).transform("mean")),
        "delta": add_noise(lambda x, y: y.groupby(x).transform("mean") - y.mean()),
    }


def run_k_fold_demo(seed: int) -> DemoResult:
    result, table, test_table = _design_noise_table(seed, center_custom=False)
    conclusion = f"Smallest significance: {result.score_frame['significance'].min():.2f}. x is independent of y."
    return _evaluate_design("1. Five folds, uncentred coders", result, table, test_table, conclusion)


def run_leave_one_out_demo(seed: int) -> DemoResult:
    result, table, test_table = _design_noise_table(seed, split="leave_one_out", center_custom=False, allow_leaks=True)
    recovered = table["y"].sum() - (ROW_COUNT - 1) * result.cross_frame["x_constant"]
    conclusion = (
        f"No row was encoded from its own outcome, yet y = sum(y) - (n - 1) * x_constant to within "
        f"{(recovered - table['y']).abs().max():.3f}, where the noise allows {(ROW_COUNT - 1) * NOISE_SCALE:.3f}."
    )
    return _evaluate_design("2. Leave-one-out, uncentred coders", result, table, test_table, conclusion)


def run_centered_demo(seed: int) -> DemoResult:
    conclusion = "The audit did not catch the uncentred coder."
    try:
        _design_noise_table(seed, split="leave_one_out", center_custom=False)
    except LeakError as error:
        conclusion = f"Without centring, the design raises LeakError: {error}"
    return _evaluate_design(
        "3. Leave-one-out, crossframe's defaults", *_design_noise_table(seed, split="leave_one_out"), conclusion
    )


def plot_results(demo_results: list[DemoResult]) -> bytes:
    """Return a PNG that plots `x_constant` against the outcome for each result."""
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, demo_result in zip(figure.subplots(1, len(demo_results), sharey=True), demo_results, strict=True):
        scores = demo_result.result.score_frame.set_index("variable").loc["x_constant"].to_dict()
        axes.scatter(
            demo_result.result.cross_frame["x_constant"],
            demo_result.outcome,
            s=14,
            color="#c2571a" if scores["leaks"] else "#2f6fb3",
        )
        axes.set_title(f"{demo_result.title}\nR² = {scores['rsq']:.4f}", fontsize=10)
        axes.set_xlabel("x_constant in the cross-frame")
        axes.locator_params(nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("y (pure noise)")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _design_noise_table(seed: int, **settings: Any) -> tuple[Result, pd.DataFrame, pd.DataFrame]:
    """Return the design, its training table and an independent test table."""
    rng = np.random.default_rng(seed)
    table, test_table = make_noise_table(ROW_COUNT, rng), make_noise_table(20 * ROW_COUNT, rng)
    return design(table, "y", coders=["impact"], custom_coders=make_leaky_coders(seed), **settings), table, test_table


def _evaluate_design(
    title: str, result: Result, table: pd.DataFrame, test_table: pd.DataFrame, conclusion: str
) -> DemoResult:
    with warnings.catch_warnings(action="ignore"):  # Centred, two of the coders are nearly collinear.
        model = OLS(table["y"], add_constant(result.cross_frame)).fit()
        summary = str(model.summary())
    predicted = model.predict(add_constant(result.plan.prepare(test_table), has_constant="add"))
    skill = 1 - ((test_table["y"] - predicted) ** 2).mean() / ((test_table["y"] - table["y"].mean()) ** 2).mean()
    return DemoResult(title, result, table["y"], summary, model.rsquared, skill, conclusion)
