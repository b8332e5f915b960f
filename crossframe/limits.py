"""The documented size limits. Each is checked before the allocation or computation that it bounds."""

from crossframe.errors import CrossframeError

MAX_COLUMNS = 20_000
MAX_CLASSES = 200
MAX_FOLDS = 1_000
MAX_CUSTOM_CODER_FOLDS = 20_000
MAX_LEVEL_FOLD_SUMS = 1_000_000_000
MAX_OUTPUT_VALUES = 2_000_000_000
MAX_PLAN_FILE_BYTES = 2_000_000_000
MAX_FORMULA_CHARACTERS = 1_000
MAX_FORMULA_OPERANDS = 50
MAX_NA_VALUES = 1_000
MAX_MAGNITUDE = 1e45  # Scoring takes sixth powers, which must stay finite.


def check_limit(amount: float, limit: float, unit: str, remedy: str) -> None:
    """Raise `CrossframeError` if `amount` exceeds `limit`. The message names `unit` and ends with `remedy`."""
    if amount > limit:
        raise CrossframeError(f"{amount:,} {unit} is past the limit of {limit:,}. {remedy}")
