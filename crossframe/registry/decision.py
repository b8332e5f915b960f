"""The result of the promotion gate."""

from dataclasses import KW_ONLY, dataclass

from crossframe.registry.state import ReasonCode, Verdict


@dataclass(frozen=True)
class GateDecision:
    """A verdict on a candidate version, with a `code` for logic and a `reason` for display.

    Skill is 1 - loss / loss of a constant prediction, on the `n_rows` rows that the current version was not fitted
    on. `forward_skill` is the current version's, and is None if those rows are unreliable. `standard_error` is that
    of the difference in skill. A decision `is_final` if it depends only on the two versions, so that a rerun need not
    repeat it. `should_alert` says whether a rejection or hold emits an event.
    """

    verdict: Verdict
    reason: str
    _: KW_ONLY
    code: ReasonCode
    n_rows: int = 0
    candidate_skill: float | None = None
    forward_skill: float | None = None
    standard_error: float | None = None
    is_final: bool = True
    should_alert: bool = True
