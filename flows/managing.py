"""The manage flow: an operator approves, rolls back, pins or unpins a version from the Prefect UI."""

from typing import Literal, assert_never, get_args

from prefect.runtime import flow_run

from crossframe.errors import CrossframeError, format_list, format_value
from crossframe.flows.decorator import FlowOutcome, crossframe_flow
from crossframe.flows.forms import FormLayout
from crossframe.flows.runtime import publish_registry_updates
from crossframe.io.leases import acquire_lease
from crossframe.options import DEFAULT_STORE
from crossframe.registry.status import format_live_status, format_promotion_columns
from crossframe.registry.version import Version
from crossframe.registry.writable import WritableStore
from crossframe.tasks.deployment_record import MANAGE_FLOW
from crossframe.tasks.status_artifact import show_links

Action = Literal["approve", "roll back", "pin", "unpin"]

_STATE_NAMES = {"approve": "Approved", "roll back": "RolledBack", "pin": "Pinned", "unpin": "Unpinned"}
_LAYOUT = FormLayout(hidden=("name", "store"), required=("action", "reason"), hint="")


@crossframe_flow(MANAGE_FLOW, lambda parameters: f"manage-{parameters.get('name')}", _LAYOUT)
def manage_flow(
    action: Action, reason: str, name: str, version: int | None = None, store: str = DEFAULT_STORE
) -> FlowOutcome[Version]:
    """Change which version is live, and record why.

    Args:
        action: Approve makes a version live, and removes any pin. Roll back and pin make one live, and keep it live
            until you approve another or unpin it.
        reason: Why. The history records it.
        name: The plan's name in the store.
        version: The version's number. If empty: the held version for approve, the previous live one for roll back,
            and the live one for pin.
        store: The directory or URL that holds plans and the cache.
    """
    if action not in get_args(Action):
        raise CrossframeError(f"action cannot be {format_value(action)}. Choose {format_list(get_args(Action))}.")
    if not (reason := " ".join(reason.split())):
        raise CrossframeError("reason is blank. Say why, for the history.")
    registry = WritableStore(store)
    with acquire_lease(registry.root, flow_run.id):  # A run without a lease counts as crashed.
        before = registry.current(name)
        current = _apply_action(registry, name, action, version, reason)
        publish_registry_updates(registry, name)
        show_links(current)
    is_promotion = before is None or before.number != current.number
    message = format_live_status(registry, name)
    if before and not is_promotion and before.is_pinned == current.is_pinned:
        return FlowOutcome(current, "Unchanged", f"Nothing has changed. {message}", summary=f"{current}, unchanged")
    columns = format_promotion_columns(registry, current) if is_promotion else ""
    return FlowOutcome(current, _STATE_NAMES[action], f"{message} {columns}".strip(), summary=f"{current}, {reason}")


def _apply_action(store: WritableStore, name: str, action: Action, number: int | None, reason: str) -> Version:
    reference = name if number is None else f"{name}@{number}"
    match action:
        case "approve":
            return store.promote(_find_held_version(store, name) if number is None else store.get(reference), reason)
        case "roll back" if number is None:
            return store.roll_back(name, reason)
        case "roll back" | "pin":
            return store.pin(store.get(reference), reason)
        case "unpin":
            if not store.get(reference).is_current:
                raise CrossframeError(f"{reference} is not live, so it is not pinned. Leave version empty.")
            return store.unpin(name, reason)
        case _:
            assert_never(action)


def _find_held_version(store: WritableStore, name: str) -> Version:
    """Return the only held version that is newer than the current one. With several, the operator must choose."""
    current = store.current(name)
    held = [
        version
        for version in store.versions(name)
        if version.entry.status == "held" and version.number > (current.number if current else 0)
    ]
    if len(held) == 1:
        return held[0]
    numbers = format_list([version.number for version in reversed(held)])
    problem = f"Versions {numbers} of {name} are held" if held else f"No new version of {name} is held"
    raise CrossframeError(f"{problem}. Set version to the number of the one to approve.")
