"""One factor's effects in the format that `effects` returns."""

import numpy as np
import pandas as pd

from crossframe.report.views import is_interaction
from crossframe.table.outcome import Outcome

_OPTIONAL_COLUMNS = ("outcome_class", "low", "high", "south", "north", "west", "east")
_ESTIMATE_COLUMNS = ("rows", "mean", "effect", "standard_error", "adjusted_effect", "adjusted_standard_error")


def format_public_effects(effects: pd.DataFrame, outcome: Outcome) -> pd.DataFrame:
    is_pair = is_interaction(effects["source"].iat[0], effects["kind"].iat[0])
    order = ["outcome_class", "low", "adjusted_effect" if is_pair else "effect"]
    effects = effects.sort_values(order, ascending=[True, True, False], kind="stable", ignore_index=True)
    columns = [name for name in _OPTIONAL_COLUMNS if effects[name].notna().any()]
    columns.insert(int("outcome_class" in columns), "level")
    table = effects[[*columns, *_ESTIMATE_COLUMNS]]
    if effects["kind"].eq("dates").any():
        table = table.assign(**{bound: pd.to_datetime(effects[bound], unit="s", utc=True) for bound in ("low", "high")})
    if outcome.kind not in ("numeric", "multioutput"):
        table = table.assign(ratio=np.exp(effects["effect"]), adjusted_ratio=np.exp(effects["adjusted_effect"]))
    table = table.assign(lower=effects["lower"], upper=effects["upper"])
    if outcome.kind == "survival":
        return table.assign(events=(effects["observed"] * effects["weight"]).round(6), time_at_risk=effects["weight"])
    return table.assign(exposure=effects["weight"]) if outcome.exposure else table
