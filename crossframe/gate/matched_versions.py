"""Match the rows of two versions, apart from those that were immature in the older one, and run the data checks."""

from dataclasses import dataclass

import numpy as np

from crossframe.gate.data_checks import run_data_quality_checks
from crossframe.gate.row_matching import RowMatching, match_rows
from crossframe.gate.training_rows import PartitionReader, TrainingRows
from crossframe.io.parquet import read_parquet
from crossframe.registry.decision import GateDecision
from crossframe.registry.version import Version
from crossframe.settings import Settings


@dataclass(frozen=True)
class MatchedVersions:
    """The rows of two versions, their `matching`, and the `hold` of the first data check that fails."""

    old_rows: TrainingRows
    new_rows: TrainingRows
    matching: RowMatching
    hold: GateDecision | None

    @classmethod
    def match(
        cls, challenger: Version, champion: Version, read_partition: PartitionReader, settings: Settings
    ) -> MatchedVersions:
        old_rows = TrainingRows(champion, max_time=_find_last_mature_time(challenger, champion))
        new_rows = TrainingRows(challenger, champion, read_partition)
        matching = match_rows(old_rows, new_rows, settings.key)
        return cls(old_rows, new_rows, matching, run_data_quality_checks(old_rows, new_rows, matching))


def _find_last_mature_time(challenger: Version, champion: Version) -> float | None:
    """Return the time after which the champion's rows were immature, by the challenger's delay. None if none was.

    The challenger may lack those rows, and their labels may have changed.
    """
    labels, old_labels = (version.manifest.get("labels") or {} for version in (challenger, champion))
    if not (labels.get("cutoff") and champion.split and champion.split.time == labels["cutoff"]["column"]):
        return None
    last_time = max(np.fmax.reduce(read_parquet(file)["time"].to_numpy()) for file in champion.files("rows"))
    mature_time = min(labels["cutoff"]["time"], last_time + old_labels.get("delay", 0) - labels["delay"])
    return float(mature_time) if mature_time < last_time else None
