"""Options other than the settings of a design: file reading, drift limits and flow execution."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from crossframe.errors import CrossframeError, format_value
from crossframe.utils.models import Flag, Model, Name, Names, document_model_fields

DEFAULT_STORE = "crossframe-store"


def check_plan_name(name: str) -> str:
    """Return `name` if it is safe as a directory name and in an event's resource ID, and otherwise raise."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}", name):
        raise CrossframeError(
            f"{format_value(name)} cannot name a plan. Use up to 80 letters, digits, dashes and underscores."
        )
    return name


@document_model_fields
class ReadOptions(Model):
    """Options for reading a file, for properties that cannot always be detected.

    Parameters
    ----------
    {fields}
    """

    encoding: str | None = None
    """The text encoding, such as windows-1251. If not given, UTF-8 or windows-1252. A byte-order mark overrides it."""
    delimiter: str | None = None
    """The field delimiter. Detected if not given."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator. Needed only if numbers such as 1,234 are ambiguous."""
    date_format: str | None = None
    """A date format such as %d/%m/%Y. Needed only if dates such as 02/06/2024 are ambiguous."""
    sheet: str | None = None
    """The name of the Excel sheet. Needed only if several sheets contain data."""
    skip_rows: int | None = Field(default=None, ge=0)
    """The number of rows above the header. Detected if not given."""
    header: bool | None = None
    """Whether the first row contains the column names. Needed only if that row looks like data. Without a header, the
    names are column_1, column_2 and so on."""
    missing_words: Names = ()
    """Additional strings to read as missing values in numeric and date columns."""
    max_gb: float = Field(default=1, gt=0)
    """The maximum decompressed size of a text file, in GB. Reading takes about five times as much memory."""


class _Limits(Model):
    unseen: float = Field(default=0.05, ge=0, title="Unseen levels")
    """The maximum increase in the fraction of rows whose level was not seen in training."""
    missing: float = Field(default=0.1, ge=0, title="Missing values")
    """The maximum change in the fraction of missing values. A decrease counts only if that fraction has at least
    halved."""
    shift: float = Field(default=0.15, ge=0, title="Shift")
    """The maximum total variation distance from the training distribution: the fraction of values that would have to
    change to match it."""
    outliers: float = Field(default=0.02, ge=0, title="Outliers")
    """The maximum increase in the fraction of numbers or dates that are far outside the training range, or concentrated
    on one value."""


def _validate_column_limits(limits_by_name: dict[str, float]) -> dict[str, float]:
    _Limits(**limits_by_name)
    return limits_by_name


_ColumnLimits = Annotated[dict[str, float], AfterValidator(_validate_column_limits)]


@document_model_fields
class DriftLimits(_Limits):
    """Limits on how much a batch may differ from the training data, beyond sampling error.

    Parameters
    ----------
    {fields}

    Examples
    --------
    >>> import crossframe as cf
    >>> cf.DriftLimits(shift=0.2, columns={"price": {"shift": 0.5}}, ignore=["campaign"]).shift
    0.2
    """

    columns: Annotated[dict[Name, _ColumnLimits], Flag("COLUMN.LIMIT=VALUE,...", name="column-limits")] = Field(
        default_factory=dict, title="Limits by column"
    )
    """Limits by column name, which override the general limits."""
    ignore: Annotated[Names, Flag(name="ignore-drift")] = Field(default=(), title="Columns to ignore")
    """Columns that are reported, but never count as drifted."""


@document_model_fields
class RunOptions(Model):
    """Execution options of a flow run.

    Parameters
    ----------
    {fields}
    """

    runner: str = Field(default="threads", pattern=r"^(threads|processes|dask|(tcp|tls)://.+)$")
    """Where tasks run: threads, processes, dask (a local cluster), or the address of a Dask scheduler."""
    workers: int | None = Field(default=None, ge=1)
    """The number of concurrent tasks. If not given, one for each CPU core."""
    partition_rows: int | None = Field(default=None, ge=1)
    """Stream a Parquet file in partitions if it has more rows than this. If not given, only very large files are
    partitioned."""
    write_cross_frame: bool = True
    """Publish the cross-frame with the plan."""
    cache_gb: float = Field(default=20, ge=0)
    """The size, in GB, that the store's cache is trimmed to after a run."""
    keep_versions: int | None = Field(default=None, ge=1)
    """After training, keep this many of the newest versions and this many of the most recently current, and delete the
    others."""
    same_columns: bool = False
    """Give a new version exactly the output columns of the current version."""
    strict: bool = False
    """Raise Alert, or exit with status 3, if a version is rejected or held, or a batch has drifted."""
