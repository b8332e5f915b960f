"""The store operations that only flows and maintenance commands use: publishing, decisions and garbage collection."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from uuid import UUID, uuid4

from crossframe.errors import CorruptVersionError, CrossframeError
from crossframe.io import checksums, leases, paths
from crossframe.registry.decision import GateDecision
from crossframe.registry.state import Change, Entry, LiveMetrics, OutboxEvent, ReasonCode, RegistryState
from crossframe.registry.status import format_live_metrics
from crossframe.registry.store import Store
from crossframe.registry.version import Version, format_plans_command


class WritableStore(Store):
    def get_staging_directory(self, lease_id: str) -> str:
        return f"{self.root}/cache/staging/{lease_id}"

    def read_state(self, name: str) -> RegistryState:
        return self._read_latest_state(name)[1]

    def get_id(self) -> str:
        """Return the store's identity: a digest of its location and of a random token, which the first call creates.

        The token distinguishes stores at one path on two machines, and the location distinguishes a store's copies.
        """
        token_path = f"{self.root}/token"
        if not paths.path_exists(token_path):
            with suppress(FileExistsError):
                paths.create_file(token_path, uuid4().hex.encode())
        location = paths.normalize_location(self.root).encode()
        return checksums.compute_digest(paths.read_bytes(token_path) + location)[:16]

    def list_protected_paths(self) -> list[str]:
        """List what no output may replace: the versions' files, and the sources that they were trained on."""
        sources = (
            source for name in self.names() for version in self.versions(name) for source in _list_sources(version)
        )
        return [f"{self.root}/plans", *dict.fromkeys(sources)]

    def record_source(self, version: Version, source: str) -> None:
        """Record that `source` also holds the training data of `version`."""
        known_sources = _list_sources(version)
        if source in known_sources or source.startswith(leases.get_lease_directory(self.root)):
            return

        def append_source(state: RegistryState) -> Entry:
            entry = state.get_entry(version.number)
            entry.sources = list(dict.fromkeys([*known_sources, *entry.sources, source]))
            return entry

        self._update_state(version.name, append_source)

    def list_promoted_versions(self, name: str) -> list[Version]:
        """Return the current version, followed by those that successive rollbacks would restore."""
        state = self.read_state(name)
        return [self._make_version(name, state, state.get_entry(number)) for number in reversed(state.promotions)]

    def publish(self, name: str, staging_directory: str, entry: Entry) -> Version:
        """Move `staging_directory` into the store, and register it as a candidate.

        If a version with the same content exists, return that one instead, after repairing it if it is corrupt.
        """
        directory = f"{self._get_plan_directory(name)}/{entry.folder}"
        if paths.path_exists(staging_directory):  # On a retry, it has already been moved.
            paths.move_directory(staging_directory, directory)

        def register_entry(state: RegistryState) -> Entry:
            duplicates = (other for other in reversed(state.retained_entries) if other.content == entry.content)
            registered = next(duplicates, None)
            if registered is None:
                registered = entry.model_copy(update={"number": len(state.versions) + 1})
                state.versions.append(registered)
            registered.recipe = entry.recipe
            registered.data_read = max(registered.data_read, entry.data_read)
            return registered

        version = self._update_state(name, register_entry)
        if version.folder == directory:
            return replace(version, is_new=True)
        if not version.is_whole():
            paths.move_files(directory, version.folder)
            self._update_state(name, lambda state: _record_rebuild(state, version.number))
        paths.remove_path(directory)
        return replace(version)  # A copy, without the properties that were cached from corrupt files.

    def record_decision(
        self, candidate: Version, against: Version | None, decision: GateDecision, data_read: datetime
    ) -> bool:
        """Record `decision` if `against` is still the current version, and return whether it was recorded."""
        is_recorded = False

        def apply_decision(state: RegistryState) -> Entry:
            nonlocal is_recorded
            entry, current = self._get_retained_entry(state, candidate), state.current
            is_recorded = entry is not current and (current and current.number) == (against and against.number)
            if not is_recorded:
                return entry
            entry.data_read = max(entry.data_read, data_read)
            if current and decision.forward_skill is not None:
                current.forward_skill, current.forward_rows = decision.forward_skill, decision.n_rows
            if decision.verdict != "promoted":
                self._record_refusal(state, entry, candidate, decision)
            elif state.pinned:
                command = format_plans_command("unpin", candidate)
                reason = f"{against} is pinned: promote this version, or unpin with {command}"
                hold = replace(decision, verdict="held", code=ReasonCode.CHAMPION_PINNED, reason=reason, is_final=False)
                self._record_refusal(state, entry, candidate, hold)
            else:
                entry.decided_against = None
                self._make_current(candidate.name, state, entry, decision.code, decision.reason)
            return entry

        self._update_state(candidate.name, apply_decision)
        return is_recorded

    def _record_refusal(self, state: RegistryState, entry: Entry, candidate: Version, decision: GateDecision) -> None:
        """Record a rejection or hold. An exact repeat of the entry's status adds no history and no event."""
        current_number = state.current.number if state.current else None
        entry.decided_against = current_number if decision.is_final else None
        if decision.verdict == "held" and decision.is_final and (holds := state.list_holds(entry)):
            reason = (
                f"{decision.reason}; {len(holds) + 1} cycles have been held, since {holds[0].when:%Y-%m-%d %H:%M} UTC; "
                f"if the change is intended, accept it with: {format_plans_command('promote', candidate)}"
            )
            decision = replace(decision, reason=reason)
        if (entry.status, entry.reason) == (decision.verdict, decision.reason):
            return
        entry.set_status(decision.verdict, decision.code, decision.reason)
        state.record_change(Change(number=entry.number, action=decision.verdict, reason=decision.reason))
        if decision.should_alert:
            payload = {
                "version": entry.number,
                "current": current_number,
                "reason": decision.reason,
                "store": self.root,
                "report": candidate.report_path,
            }
            state.enqueue_event(decision.verdict, payload)

    def record_live_metrics(self, version: Version, live: LiveMetrics) -> None:
        """Record `live`, and queue an event when it first shows that the version's skill has fallen."""

        def set_live_metrics(state: RegistryState) -> Entry:
            entry = state.get_entry(version.number)
            if live.has_fallen and not (entry.live and entry.live.has_fallen):
                payload = {"version": entry.number, "store": self.root, "reason": format_live_metrics(live)}
                state.enqueue_event("degraded", payload | live.model_dump(exclude={"has_fallen"}))
            entry.live = live
            return entry

        self._update_state(version.name, set_live_metrics)

    def replace_report(self, version: Version, page: str) -> None:
        paths.write_bytes(version.report_path, page.encode())
        self._update_report_headers(version.name, {version.number})

    def mark_events_sent(self, name: str, events: Iterable[OutboxEvent]) -> None:
        sent_ids: set[UUID] = {event.id for event in events}

        def remove_sent_events(state: RegistryState) -> Entry:
            state.unsent = [event for event in state.unsent if event.id not in sent_ids]
            return state.versions[-1]

        self._update_state(name, remove_sent_events)

    def apply_retention(self, name: str, keep: int, protected_version: Version | None = None) -> list[Version]:
        """Delete and return the expired versions, except `protected_version` and any whose run is still active."""
        expired: list[Version] = []

        def delete_expired_entries(state: RegistryState) -> Entry:
            # A version's directory is named after the lease of the run that built it.
            in_use = {lease.id for lease in leases.list_leases(self.root) if lease.is_live}
            if protected_version:
                in_use.add(protected_version.entry.folder)
            entries = [entry for entry in state.list_expired_entries(keep) if entry.folder not in in_use]
            expired[:] = [self._make_version(name, state, entry) for entry in entries]
            for entry in entries:
                state.delete_entry(entry, ReasonCode.EXPIRED, f"only {keep} are kept")
            return state.versions[-1]

        self._update_state(name, delete_expired_entries)
        for version in expired:
            paths.remove_path(version.folder)
        return expired

    def remove_orphans(self, include_unregistered: bool = False) -> int:
        """Remove the files and directories of killed runs, and return how many there were.

        If `include_unregistered`, also remove directories that belong to no lease and no version.
        """
        if not include_unregistered and all(lease.is_live for lease in leases.list_leases(self.root)):
            return 0
        plan_directories = {
            name: self._get_plan_directory(name)
            for name in paths.list_directory(f"{self.root}/plans")
            if "." not in name
        }
        # List directories, then leases, then registries, so that a run that finishes meanwhile loses nothing.
        staged_ids = paths.list_directory(f"{self.root}/cache/staging")
        children = {name: paths.list_directory(directory) for name, directory in plan_directories.items()}
        all_leases = leases.list_leases(self.root)
        live_ids = {lease.id for lease in all_leases if lease.is_live}
        dead_ids = {lease.id for lease in all_leases if not lease.is_live}
        orphans = [self.get_staging_directory(lease_id) for lease_id in staged_ids if lease_id not in live_ids]
        for name, directory in plan_directories.items():
            try:
                state = self.read_state(name)
            except CrossframeError:  # Without a readable registry, orphans cannot be identified.
                continue
            in_use = {"registry", *live_ids, *(entry.folder for entry in state.retained_entries)}
            removable = dead_ids | {entry.folder for entry in state.versions}
            # If the registry is missing, the version directories are the only remaining data.
            if include_unregistered and state.versions:
                removable.update(children[name])
            orphans += [
                f"{directory}/{child}" for child in children[name] if child in removable and child not in in_use
            ]
        orphans += [
            leases.get_scratch_path(lease.output_directory, lease.id)
            for lease in all_leases
            if lease.output_directory and not lease.is_live
        ]
        if include_unregistered and not live_ids:
            orphans += [f"{self.root}/{file}" for file in paths.find_files(self.root, "**/.*.partial")]
        lease_files = [
            f"{leases.get_lease_directory(self.root)}/{lease_id}{suffix}"
            for lease_id in dead_ids
            for suffix in (".rows", "", ".lock")
        ]
        for path in [*orphans, *lease_files]:
            paths.remove_path(path)
        return len(orphans)


def _list_sources(version: Version) -> list[str]:
    try:
        return version.entry.sources or [version.manifest["data"]]
    except CorruptVersionError:
        return []


def _record_rebuild(state: RegistryState, number: int) -> Entry:
    state.record_change(Change(number=number, action="rebuilt", reason="its files were damaged"))
    return state.get_entry(number)
