"""Express effects, which are on the link scale, in the units that a reader expects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from crossframe.report.formatting import describe_observed_mean, format_mean, format_tick
from crossframe.stats.families import get_family
from crossframe.table.outcome import Outcome

_MAX_LOG_RATIO = 50
_TIMES_SIGN = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class EffectScale:
    """`convert` maps effects to the values that `title` names. `prefix` precedes their text."""

    title: str
    convert: Callable[[Any], Any]
    is_percentage: bool = False
    is_logarithmic: bool = False
    prefix: str = ""

    @property
    def reference(self) -> float:
        """The value of no effect."""
        return float(self.convert(np.zeros(1))[0])

    def format_tick(self, value: float) -> str:
        return f"{format_tick(100 * value)}%" if self.is_percentage else format_tick(value)

    def format_effect(self, effect: float) -> str:
        value = float(self.convert(np.array([effect]))[0])
        if not self.prefix:
            return format_mean(value, self.is_percentage)
        return f"{self.prefix if value > 0 else ''}{format_mean(value, digits=3)}"


def make_outcome_scale(outcome: Outcome, target: str | None, overall_mean: float | None) -> EffectScale:
    """Return the scale of the outcome's mean. A hazard has no single mean, so its scale is relative."""
    if overall_mean is None or outcome.kind == "survival":
        return make_relative_scale(outcome, target)
    family = get_family(outcome.kind)
    intercept = family.apply_link(np.array([overall_mean]))
    return EffectScale(
        describe_observed_mean(outcome, target),
        lambda effects: family.apply_inverse_link(intercept + np.asarray(effects)),
        outcome.kind in ("binary", "multiclass"),
        family.is_multiplicative,
    )


def make_relative_scale(outcome: Outcome, target: str | None) -> EffectScale:
    """Return the scale of differences for the identity link, and of ratios for the others."""
    if get_family(outcome.kind).is_linear:
        return EffectScale(f"difference in {describe_observed_mean(outcome, target)}", np.asarray, prefix="+")
    if outcome.classes:
        title = f"{'hazard' if outcome.kind == 'survival' else 'odds'} ratio that {outcome.name} is “{target}”"
    else:
        title = f"ratio of {describe_observed_mean(outcome, target)}"
    return EffectScale(
        title, lambda effects: np.exp(np.minimum(effects, _MAX_LOG_RATIO)), is_logarithmic=True, prefix=_TIMES_SIGN
    )
