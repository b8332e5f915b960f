"""The role of each source column, which the split, the coders, drift detection and the gate all read."""

import re
from collections.abc import Mapping
from typing import get_args

from crossframe.errors import format_list
from crossframe.settings import Role

__all__ = ["Role", "format_roles", "has_load_metadata_name", "infer_constant_column_role"]

_LOAD_METADATA_NAME_PATTERN = re.compile(
    r"(^|[^a-z])((re)?load|batch|run|file|export|extract|ingest|import|etl|version|snapshot|source)", re.I
)


def has_load_metadata_name(column: str) -> bool:
    """Return whether `column` is named like load metadata. Use it only to break a tie that the values leave."""
    return _LOAD_METADATA_NAME_PATTERN.search(column) is not None


def infer_constant_column_role(column: str) -> Role:
    """Return the role of a column with one value in training: a single load's metadata, or an input yet to vary."""
    return "metadata" if has_load_metadata_name(column) else "input"


def format_roles(roles: Mapping[str, Role]) -> str:
    """Describe in one line the columns whose role is not `input`, and how to override that."""
    columns_by_role = {role: [name for name in roles if roles[name] == role] for role in get_args(Role)}
    parts = [f"{role} {format_list(names)}" for role, names in columns_by_role.items() if names and role != "input"]
    return f"{'; '.join(parts) or 'every column is an input'}. Set roles to override."
