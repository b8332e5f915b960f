"""The registry state of one plan name, and its transitions. This module does no I/O."""

import uuid
from datetime import UTC, datetime
from enum import StrEnum, auto
from itertools import groupby, takewhile
from typing import Any, Literal

from pydantic import BaseModel, Field

FORMAT_VERSION = 2
_MAX_HISTORY_LENGTH = 200

Verdict = Literal["promoted", "rejected", "held"]


class ReasonCode(StrEnum):
    """Why a version has its status. Logic branches on this code, and the `reason` text is for display only."""

    UNDECIDED = auto()  # A candidate that has no decision yet.

    # Promoted by a flow.
    TRAINED = auto()  # By the train flow, which bypasses the gate.
    FIRST_VERSION = auto()
    CHAMPION_CORRUPT = auto()
    NO_OUTCOME = auto()
    TOO_FEW_NEW_ROWS = auto()
    BETTER = auto()
    NO_WORSE = auto()  # Not significantly worse.
    WITHIN_MARGIN = auto()  # Significantly worse, by less than the margin.

    # Rejected by the gate.
    WORSE = auto()
    SIGNAL_LOST = auto()
    SUPERSEDED = auto()  # The current version was trained on data that was read later.
    NO_NEW_ROWS = auto()  # Drift started the run, and the data has no row that the current version lacks.

    # Held for review.
    NOT_COMPARABLE = auto()
    OUTCOMES_MODIFIED = auto()
    ROWS_DUPLICATED = auto()
    ROWS_REMOVED = auto()
    OUTCOME_SHIFT = auto()
    RUNAWAY_RATE = auto()  # The latest labels look pending. Holds a first version too.
    NEW_ROWS_INVALID = auto()  # An input of the new rows is out of range, missing, swapped or of another type.
    INPUT_REVEALS_OUTCOME = auto()  # An unconfirmed input alone determines the outcome. Holds a first version too.
    SUSPECTED_LEAKAGE = auto()  # One column explains a large rise in skill over the current version.
    COLUMN_DEGRADED = auto()  # A required column is missing or changed, and skill dropped.
    CHAMPION_PINNED = auto()

    # Set by a user.
    MANUAL_PROMOTION = auto()
    MANUAL_PIN = auto()
    ROLLBACK_TARGET = auto()  # The version that a rollback made current.
    ROLLED_BACK = auto()  # The version that a rollback replaced.
    MANUAL_DELETION = auto()

    EXPIRED = auto()  # Deleted by the retention policy.


def get_utc_now() -> datetime:
    return datetime.now(UTC)


class LiveMetrics(BaseModel):
    """The `metrics` of a version's logged predictions, on the `rows` whose labels have arrived.

    `has_fallen` if their skill is significantly below `validated_skill`, by more than the gate's margin.
    """

    rows: int
    metrics: dict[str, float]
    validated_skill: float
    has_fallen: bool


class Entry(BaseModel):
    """The registry's record of one version. Field names are keys of the state file.

    `folder` is its directory name. `data`, `recipe` and `content` are digests of its training data, of all inputs to
    training, and of its files and settings. `status` is not reconsidered while the version `decided_against` is
    current. `forward_skill` is its skill on `forward_rows` later rows, measured by the last retrain while it was
    current. `sources` lists the locations of its training data; if it is empty, the manifest has the only one.
    """

    number: int = 0
    folder: str
    created: datetime
    data_read: datetime
    data: str
    recipe: str | None
    content: str
    rows: int
    columns: int
    status: Literal["candidate", "deleted"] | Verdict = "candidate"
    reason: str = ""
    reason_code: ReasonCode = ReasonCode.UNDECIDED
    decided_against: int | None = None
    forward_skill: float | None = None
    forward_rows: int = 0
    sources: list[str] = []
    live: LiveMetrics | None = None

    def set_status(self, status: Literal["deleted"] | Verdict, code: ReasonCode, reason: str) -> None:
        self.status, self.reason_code, self.reason = status, code, reason


class Change(BaseModel):
    """A history record for version `number`. A promotion lists the output columns that it `added` and `removed`."""

    when: datetime = Field(default_factory=get_utc_now)
    number: int
    action: Literal["pinned", "unpinned", "rebuilt", "deleted"] | Verdict
    reason: str = ""
    added: list[str] = []
    removed: list[str] = []


class OutboxEvent(BaseModel):
    """An unsent event. It is saved atomically with the state change that it reports (a transactional outbox)."""

    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    verdict: Literal["degraded"] | Verdict
    payload: dict[str, Any]


class RegistryState(BaseModel):
    """The saved state of one plan name.

    `versions[i]` has the number i + 1, and a deleted version keeps its entry, so numbers are never reused.
    `promotions` is a stack of version numbers: the last is current, and a rollback pops it. `unsent` is the outbox.
    """

    format: int = FORMAT_VERSION
    versions: list[Entry] = []
    promotions: list[int] = []
    pinned: bool = False
    history: list[Change] = []
    unsent: list[OutboxEvent] = []

    @property
    def current(self) -> Entry | None:
        return self.get_entry(self.promotions[-1]) if self.promotions else None

    @property
    def retained_entries(self) -> list[Entry]:
        return [entry for entry in self.versions if entry.status != "deleted"]

    def get_entry(self, number: int) -> Entry:
        return self.versions[number - 1]

    def record_change(self, change: Change) -> None:
        self.history = [*self.history[1 - _MAX_HISTORY_LENGTH :], change]

    def enqueue_event(self, verdict: Literal["degraded"] | Verdict, payload: dict[str, Any]) -> None:
        if verdict == "promoted":  # A promotion makes the unsent refusals obsolete.
            self.unsent = [event for event in self.unsent if event.verdict in ("promoted", "degraded")]
        self.unsent.append(OutboxEvent(verdict=verdict, payload=payload))

    def is_undecided(self, entry: Entry) -> bool:
        """Whether the gate still has to compare `entry` with the current version."""
        current = self.current
        if entry is current or entry.reason_code is ReasonCode.ROLLED_BACK:
            return False
        return current is None or entry.decided_against != current.number

    def list_holds(self, entry: Entry) -> list[Change]:
        """Return the first hold of each version before `entry` that was held since the last promotion."""
        recent_changes = takewhile(lambda change: change.action != "promoted", reversed(self.history))
        holds = {change.number: change for change in recent_changes if change.action == "held"}
        return [holds[number] for number in sorted(holds) if number < entry.number]

    def record_manual_override(self) -> None:
        """Mark every promoted version as decided, so that a rerun on its data cannot undo a user's choice."""
        for number in self.promotions:
            self.get_entry(number).decided_against = self.promotions[-1]

    def delete_entry(self, entry: Entry, code: ReasonCode, reason: str) -> None:
        entry.set_status("deleted", code, reason)
        remaining = (number for number in self.promotions if number != entry.number)
        self.promotions = [number for number, _ in groupby(remaining)]  # Merge the repeats that are now adjacent.
        self.record_change(Change(number=entry.number, action="deleted", reason=reason))

    def list_expired_entries(self, keep: int) -> list[Entry]:
        """Return the entries that are among neither the newest `keep` nor the last `keep` to be promoted.

        The second condition keeps a series of rejected versions from expiring the promoted ones.
        """
        retained_numbers = {
            *list(dict.fromkeys(reversed(self.promotions)))[:keep],
            *(entry.number for entry in self.retained_entries[-keep:]),
        }
        return [entry for entry in self.retained_entries if entry.number not in retained_numbers]
