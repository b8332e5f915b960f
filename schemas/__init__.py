"""pandera contracts for what goes into and comes out of the flows."""

from crossframe.schemas.contracts import (
    FOLD_PLAN_SCHEMA,
    SCORE_FRAME_SCHEMA,
    build_cross_frame_schema,
    build_fold_plan,
    build_new_data_schema,
    build_training_schema,
)
from crossframe.schemas.validation import ValidationFailed, load_schema, validate_frame

__all__ = [
    "FOLD_PLAN_SCHEMA",
    "SCORE_FRAME_SCHEMA",
    "ValidationFailed",
    "build_cross_frame_schema",
    "build_fold_plan",
    "build_new_data_schema",
    "build_training_schema",
    "load_schema",
    "validate_frame",
]
