"""The version registry: immutable versions under a plan name, one of which is current.

A name's state is the highest-numbered revision file in `registry/`. An update creates the next revision exclusively,
and retries if another writer created it first (optimistic concurrency), so a crash leaves no lock behind.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from crossframe.errors import CorruptVersionError, CrossframeError, format_list, format_value, suggest_name
from crossframe.io import credentials, paths
from crossframe.migrations import upgrade_registry_state
from crossframe.options import DEFAULT_STORE, check_plan_name
from crossframe.registry.report_header import find_affected_versions, update_report_header
from crossframe.registry.state import FORMAT_VERSION, Change, Entry, ReasonCode, RegistryState
from crossframe.registry.version import Version

_MAX_STATE_FILES = 100
_MAX_LISTED_COLUMNS = 100


class Store:
    """The published versions of plans, by name. One version of each name is current.

    Parameters
    ----------
    root : str or path
        The directory or fsspec URL that was passed to the flows as `store`.

    Examples
    --------
    >>> import crossframe as cf
    >>> cf.Store("nothing-here-yet").names()
    []
    """

    def __init__(self, root: paths.AnyPath = DEFAULT_STORE) -> None:
        self.root = paths.to_absolute(credentials.resolve_url(str(root)))

    def names(self) -> list[str]:
        """List the plans.

        Returns
        -------
        list of str
            The names that have a version.
        """
        return [name for name in paths.list_directory(f"{self.root}/plans") if self._list_state_revisions(name)]

    def versions(self, name: str) -> list[Version]:
        """List a plan's versions.

        Parameters
        ----------
        name : str
            The plan's name.

        Returns
        -------
        list of Version
            Oldest first, rejected and held ones included.
        """
        state = self._read_latest_state(name)[1]
        return [self._make_version(name, state, entry) for entry in state.retained_entries]

    def current(self, name: str) -> Version | None:
        """Return a plan's current version, if it has one.

        Parameters
        ----------
        name : str
            The plan's name.

        Returns
        -------
        Version or None
            The version that was promoted last.
        """
        return next((version for version in self.versions(name) if version.is_current), None)

    def get(self, reference: str) -> Version:
        """Return a version, or raise an error that lists the available ones.

        Parameters
        ----------
        reference : str
            NAME for its current version, or NAME@VERSION.

        Returns
        -------
        Version
            The version.
        """
        name, has_number, number = reference.partition("@")
        if not (versions := self.versions(name)):
            raise CrossframeError(
                f"There is no plan {format_value(name)} in {self.root!r}. {suggest_name(name, self.names())}"
            )
        for version in versions:
            if str(version.number) == number if has_number else version.is_current:
                return version
        requested = f"version {format_value(number)}" if has_number else "current version"
        numbers = format_list([version.number for version in reversed(versions)], 12)
        raise CrossframeError(f"{format_value(name)} has no {requested}. Give {name}@N, with N one of {numbers}.")

    def promote(self, version: Version, reason: str) -> Version:
        """Make a version current, and remove any pin. Its event is sent by the next run, or by `crossframe serve`.

        Parameters
        ----------
        version : Version
            A version in this store.
        reason : str
            The reason to record in the registry.

        Returns
        -------
        Version
            The version, now current.
        """
        return self._promote_manually(version, ReasonCode.MANUAL_PROMOTION, reason, pin=False)

    def pin(self, version: Version, reason: str = "") -> Version:
        """Make a version current, and keep it current until a user promotes another or unpins it.

        Parameters
        ----------
        version : Version
            A version in this store.
        reason : str, optional
            The reason to record in the history.

        Returns
        -------
        Version
            The version, now current and pinned.
        """
        return self._promote_manually(version, ReasonCode.MANUAL_PIN, reason, pin=True)

    def unpin(self, name: str, reason: str = "") -> Version:
        """Let training replace the current version again.

        Parameters
        ----------
        name : str
            The plan's name.
        reason : str, optional
            The reason to record in the history.

        Returns
        -------
        Version
            The current version.
        """
        self.get(name)
        return self._update_state(name, lambda state: _set_pin(state, False, reason))

    def roll_back(self, name: str, reason: str = "") -> Version:
        """Return to the version that was current before this one, and pin it.

        Parameters
        ----------
        name : str
            The plan's name.
        reason : str, optional
            The reason to record in the history.

        Returns
        -------
        Version
            The version, now current.
        """
        self.get(name)

        def pop_promotion(state: RegistryState) -> Entry:
            if len(state.promotions) < 2:
                raise CrossframeError(
                    f"{format_value(name)} has no earlier version to roll back to. Promote one by number."
                )
            current, previous = state.get_entry(state.promotions[-1]), state.get_entry(state.promotions[-2])
            _require_valid_checksums(self._make_version(name, state, previous))
            suffix = reason and f": {reason}"
            self._make_current(
                name, state, previous, ReasonCode.ROLLBACK_TARGET, f"a rollback from {name}@{current.number}{suffix}"
            )
            del state.promotions[-2:]
            current.set_status("rejected", ReasonCode.ROLLED_BACK, f"rolled back{suffix}")
            state.record_manual_override()
            return _set_pin(state, True)

        return self._update_state(name, pop_promotion)

    def delete(self, version: Version) -> None:
        """Delete a version and its files. The current version, pinned or not, is never deleted.

        Parameters
        ----------
        version : Version
            A version in this store.
        """

        def delete_entry(state: RegistryState) -> Entry:
            entry = self._get_retained_entry(state, version)
            if entry is state.current:
                status = "current and pinned" if state.pinned else "current"
                raise CrossframeError(f"{version} is {status}, so it is not deleted. Promote another version first.")
            state.delete_entry(entry, ReasonCode.MANUAL_DELETION, "deleted by hand")
            return entry

        paths.remove_path(self._update_state(version.name, delete_entry).folder)

    def history(self, name: str) -> list[Change]:
        """List the changes to a plan's versions.

        Parameters
        ----------
        name : str
            The plan's name.

        Returns
        -------
        list
            The latest 200 changes, oldest first. Each has `when`, the version's `number`, the `action` and the
            `reason`, and for a promotion the columns `added` and `removed`.
        """
        return self._read_latest_state(name)[1].history

    def _promote_manually(self, version: Version, code: ReasonCode, reason: str, pin: bool) -> Version:
        _require_valid_checksums(version)

        def promote_entry(state: RegistryState) -> Entry:
            entry = self._get_retained_entry(state, version)
            if entry is state.current:
                return _set_pin(state, pin, reason)
            self._make_current(version.name, state, entry, code, reason or f"{'pinned' if pin else 'promoted'} by hand")
            state.record_manual_override()
            return _set_pin(state, pin)

        return self._update_state(version.name, promote_entry)

    def _make_current(self, name: str, state: RegistryState, entry: Entry, code: ReasonCode, reason: str) -> None:
        version, previous = self._make_version(name, state, entry), state.current
        change = Change(number=entry.number, action="promoted", reason=reason)
        if previous is not None:
            with suppress(CorruptVersionError):
                old_columns = dict.fromkeys(self._make_version(name, state, previous).columns)
                new_columns = dict.fromkeys(version.columns)
                change.added = [column for column in new_columns if column not in old_columns]
                change.removed = [column for column in old_columns if column not in new_columns]
        state.promotions.append(entry.number)
        entry.set_status("promoted", code, reason)
        state.record_change(change)
        payload = {
            "version": entry.number,
            "previous": previous.number if previous else None,
            "store": self.root,
            "plan": f"{version.folder}/plan.json",
            "cross_frame": version.cross_frame_path,
            "reason": reason,
            "added": change.added[:_MAX_LISTED_COLUMNS],
            "removed": change.removed[:_MAX_LISTED_COLUMNS],
        }
        state.enqueue_event("promoted", payload)

    def _get_retained_entry(self, state: RegistryState, version: Version) -> Entry:
        for entry in state.retained_entries:
            if entry.folder == version.entry.folder:
                return entry
        raise CrossframeError(f"{version} is not in {self.root!r}. It was deleted, or belongs to another store.")

    def _make_version(self, name: str, state: RegistryState, entry: Entry) -> Version:
        is_current = entry is state.current
        return Version(
            name, entry, f"{self._get_plan_directory(name)}/{entry.folder}", is_current, is_current and state.pinned
        )

    def _get_plan_directory(self, name: str) -> str:
        return f"{self.root}/plans/{check_plan_name(name)}"

    def _get_state_path(self, name: str, revision: int) -> str:
        return f"{self._get_plan_directory(name)}/registry/{revision:08d}.json"

    def _list_state_revisions(self, name: str) -> list[int]:
        files = paths.list_directory(f"{self.root}/plans/{name}/registry")
        return [int(file[:8]) for file in files if re.fullmatch(r"\d{8}\.json", file)]

    def _read_latest_state(self, name: str) -> tuple[int, RegistryState]:
        """Return the latest revision number and its state, or 0 and an empty state."""
        if not (revisions := self._list_state_revisions(check_plan_name(name))):
            return 0, RegistryState()
        path = self._get_state_path(name, revisions[-1])
        try:
            document = json.loads(paths.read_bytes(path))
            if document["format"] <= FORMAT_VERSION:
                return revisions[-1], RegistryState.model_validate(upgrade_registry_state(document))
        except ValidationError, ValueError, KeyError, TypeError, AttributeError:
            raise CrossframeError(f"{path!r} is damaged. Delete it to return to the state before it.") from None
        raise CrossframeError(f"{path!r} is in a newer store format. Upgrade crossframe.")

    def _update_state(self, name: str, update: Callable[[RegistryState], Entry]) -> Version:
        """Apply `update` to the latest state, save the result, and return the version of the entry that it returns.

        `update` mutates its argument, and is called again if another writer saved a revision first.
        """
        while True:
            revision, old_state = self._read_latest_state(name)
            state = old_state.model_copy(deep=True)
            entry = update(state)
            try:
                if state != old_state:
                    paths.create_file(self._get_state_path(name, revision + 1), state.model_dump_json().encode())
            except FileExistsError:
                if revision + 1 not in self._list_state_revisions(name):
                    raise
                continue
            if revision > _MAX_STATE_FILES:
                paths.remove_path(self._get_state_path(name, revision - _MAX_STATE_FILES))
            self._update_report_headers(name, find_affected_versions(old_state, state))
            return self._make_version(name, state, entry)

    def _update_report_headers(self, name: str, numbers: set[int]) -> None:
        """Update the report headers of the versions in `numbers`, and repeat if the state changed meanwhile."""
        rendered_revision = None
        while numbers and (latest := self._read_latest_state(name))[0] != rendered_revision:
            rendered_revision, state = latest
            for entry in state.retained_entries:
                if entry.number in numbers:
                    update_report_header(self._make_version(name, state, entry), state)


def _set_pin(state: RegistryState, pinned: bool, reason: str = "") -> Entry:
    current = state.get_entry(state.promotions[-1])
    if state.pinned != pinned:
        state.pinned = pinned
        state.record_change(Change(number=current.number, action="pinned" if pinned else "unpinned", reason=reason))
    return current


def _require_valid_checksums(version: Version) -> None:
    if not version.is_whole():
        raise CorruptVersionError(
            f"{version} is damaged, so it cannot be made current. Choose another version, or train on its data and "
            "settings again, which rebuilds it."
        )
