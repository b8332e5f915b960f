"""A published version. Each of its files is verified against its checksum when it is read."""

import json
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from crossframe.errors import CorruptVersionError, CrossframeError
from crossframe.io import checksums, paths
from crossframe.io.credentials import redact_secrets
from crossframe.io.parquet import read_parquet
from crossframe.migrations import upgrade_effects, upgrade_manifest
from crossframe.prediction.mixin import ModelMixin
from crossframe.registry.state import Entry
from crossframe.report.effects_mixin import EffectsMixin
from crossframe.serving.plan import Plan, load_plan
from crossframe.table.frame_adapter import to_pandas
from crossframe.table.roles import Role
from crossframe.utils.arrays import Ints

if TYPE_CHECKING:
    from crossframe.prediction.model import Model
    from crossframe.report.diagnostics import DesignDiagnostics
    from crossframe.splits.cross_validation import CrossValidation
    from crossframe.splits.folds import SplitChoice


def compute_content_digest(manifest: dict[str, Any]) -> str:
    return checksums.compute_digest(json.dumps([manifest["files"], manifest["settings"]]).encode())


@dataclass(frozen=True)
class Version(EffectsMixin, ModelMixin):
    """An immutable published version of a plan. Get one from a flow or from a `Store`.

    Attributes
    ----------
    name : str
        The plan's name. `str(version)` is NAME@NUMBER.
    entry : Entry
        Its registry record: when it was `created`, its `rows` and `columns`, its `status` with the `reason` text and
        `reason_code`, and its `forward_skill` on `forward_rows` later rows.
    folder : str
        The directory that holds its files.
    is_current : bool
        Whether it was the current version when this was read.
    is_pinned : bool
        Whether it is pinned: it stays current until a user promotes another version or unpins it.
    is_new : bool
        Whether the run that returned it created it. False if an identical version already existed.
    index : pandas.Index or None
        The index of the training frame. `cross_frame` and `outcome` have its labels for their rows.
    """

    name: str
    entry: Entry
    folder: str
    is_current: bool
    is_pinned: bool = False
    is_new: bool = False
    index: "pd.Index[Any] | None" = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"

    @property
    def number(self) -> int:
        """The version number, starting at 1 for each plan name."""
        return self.entry.number

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """Its provenance: data, settings, code, and the digest of each file."""
        try:
            manifest: dict[str, Any] = json.loads(paths.read_bytes(f"{self.folder}/manifest.json"))
            if compute_content_digest(manifest) == self.entry.content:
                return upgrade_manifest(manifest)
        except FileNotFoundError, ValueError, KeyError, TypeError:
            pass
        raise self._make_corruption_error("manifest.json")

    @property
    def columns(self) -> list[str]:
        """Its output columns, in order."""
        return self.manifest["columns"] or self.plan.columns

    @cached_property
    def plan(self) -> Plan:
        """The plan that prepares new data."""
        return load_plan(self.verified(f"{self.folder}/plan.json"))

    @cached_property
    def model(self) -> "Model | None":
        """The model that was fitted on its cross-frame, or None if it was trained without the setting `model`."""
        if not self.manifest.get("model"):
            return None
        from crossframe.prediction.model import Model
        from crossframe.prediction.storage import MODEL_FILE_NAME, deserialize_ensemble

        self.verified(f"{self.folder}/{MODEL_FILE_NAME}")  # That file has the digests of the others.
        return Model(self.plan, deserialize_ensemble(lambda name: paths.read_bytes(f"{self.folder}/{name}"), str(self)))

    @property
    def roles(self) -> dict[str, Role]:
        """The role of each source column: `input`, `time`, `group`, `id` or `metadata`."""
        return dict(self.manifest.get("roles") or self.plan.roles)

    @cached_property
    def score_frame(self) -> pd.DataFrame:
        """One row of statistics for each derived column."""
        return to_pandas(read_parquet(self.verified(f"{self.folder}/score_frame.parquet")))

    @property
    def importance(self) -> pd.DataFrame:
        """One row for each source column, strongest first: its marginal R², and its drop-column importance `adds`."""
        from crossframe.report.importance import compute_importance  # Lazy, so that serving loads no training code.

        return compute_importance(self.score_frame, self.manifest["additions"])

    @property
    def cross_frame_path(self) -> str | None:
        """The cross-frame's Parquet file or directory of files, or None if it was not written."""
        return self._find_table_path("cross_frame")

    @property
    def report_path(self) -> str:
        """The path of its self-contained HTML report."""
        return f"{self.folder}/report.html"

    @property
    def store(self) -> str:
        """The directory or URL of its store."""
        return self.folder.rsplit("/", 3)[0]

    @property
    def cross_frame(self) -> pd.DataFrame:
        """The rows to train a model on, read fully into memory."""
        return self._read_table("cross_frame")

    @property
    def outcome(self) -> pd.DataFrame:
        """The outcome and weights of the cross-frame's rows, in its order."""
        return self._read_table("outcome")

    @cached_property
    def row_indices(self) -> Ints:
        """The position in the training data of each row of the cross-frame, which omits pending and immature rows."""
        if not self.manifest.get("labels"):
            return np.arange(self.entry.rows)
        self.path("rows")  # Raises if the table was not written.
        return np.concatenate([read_parquet(self.verified(file))["row"].to_numpy() for file in self.files("rows")])

    @property
    def split(self) -> "SplitChoice | None":
        """How its rows were split into folds, and why. None if the manifest does not record it."""
        from crossframe.splits.folds import SplitChoice

        if not (document := self.manifest.get("split")):
            return None
        return SplitChoice(**{key: value for key, value in document.items() if key != "description"})

    @property
    def folds(self) -> Ints:
        """Each row's fold, from 0, in the order of the cross-frame."""
        if self.split is None:
            raise CrossframeError(f"{self} has no stored folds. Train it again.")
        return self._read_table("rows")["fold"].to_numpy()

    @property
    def cv(self) -> "CrossValidation":
        """Its folds as a splitter for scikit-learn and LightGBM."""
        from crossframe.splits.cross_validation import CrossValidation

        folds = self.folds  # Raises if the manifest records no split.
        train_fold_mask = np.array([list(bits) for bits in self.manifest["learns_from"]]) == "1"
        return CrossValidation(folds, train_fold_mask)

    def is_whole(self) -> bool:
        """Verify its files against their digests.

        Returns
        -------
        bool
            False if any is missing or altered.
        """
        try:
            self._verify_checksums()
        except CorruptVersionError:
            return False
        return True

    def files(self, stem: str) -> list[str]:
        """List the files of one of its tables.

        Parameters
        ----------
        stem : {"cross_frame", "score_frame", "outcome", "rows"}
            The table.

        Returns
        -------
        list of str
            One Parquet file for each partition, in order, or none if the table was not written.
        """
        names = (name for name in self.manifest["files"] if name.split("/")[0].removesuffix(".parquet") == stem)
        return [f"{self.folder}/{name}" for name in sorted(names)]

    def verified(self, path: str) -> str:
        """Check one of its files against its digest, and raise a `CrossframeError` if it is damaged.

        Parameters
        ----------
        path : str
            The file.

        Returns
        -------
        str
            The same path.
        """
        name = path.removeprefix(f"{self.folder}/")
        with suppress(FileNotFoundError, IsADirectoryError):
            if checksums.compute_file_digest(path) == self.manifest["files"][name]:
                return path
        raise self._make_corruption_error(name)

    @cached_property
    def _diagnostics(self) -> "DesignDiagnostics":
        from crossframe.report.diagnostics import DesignDiagnostics

        effects, summaries = (
            None if path is None else to_pandas(read_parquet(self.verified(path)))
            for path in map(self._find_table_path, ("effects", "summaries"))
        )
        effects = None if effects is None else upgrade_effects(effects)
        return DesignDiagnostics(self.entry.rows, self.columns, self.score_frame, self.manifest, effects, summaries)

    def _verify_checksums(self) -> None:
        for name in self.manifest["files"]:
            self.verified(f"{self.folder}/{name}")

    def _make_corruption_error(self, name: str) -> CorruptVersionError:
        return CorruptVersionError(
            f"{self} is damaged: {name} in {self.folder!r} is missing or altered. Train or retrain on the same data "
            "and settings, which rebuilds it, or use another version."
        )

    def _find_table_path(self, stem: str) -> str | None:
        top_level_names = (name.split("/")[0] for name in self.manifest["files"])
        paths_by_stem = {name.removesuffix(".parquet"): f"{self.folder}/{name}" for name in top_level_names}
        return paths_by_stem.get(stem)

    def path(self, stem: str) -> str:
        """Return the path of one of its tables.

        Parameters
        ----------
        stem : {"cross_frame", "score_frame", "outcome", "rows"}
            The table.

        Returns
        -------
        str
            A Parquet file, or a directory of them.
        """
        if (path := self._find_table_path(stem)) is None:
            raise CrossframeError(f"{self} has no {stem} file. Train with an outcome and with write_cross_frame on.")
        return path

    def _read_table(self, stem: str) -> pd.DataFrame:
        self.path(stem)  # Raises if the table was not written.
        frames = (to_pandas(read_parquet(self.verified(file))) for file in self.files(stem))
        rows = pd.concat(frames, ignore_index=True)
        if self.manifest.get("labels"):
            return rows.set_axis(self.row_indices if self.index is None else self.index[self.row_indices])
        return rows if self.index is None else rows.set_axis(self.index)


def format_plans_command(action: Literal["promote", "unpin"], version: Version) -> str:
    """Return the shell command that applies `action` to `version` from any directory."""
    argument = version.name if action == "unpin" else version
    return f"crossframe plans {action} {argument} --store {shlex.quote(redact_secrets(version.store))}"
