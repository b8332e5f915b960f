"""Events that trigger retraining, and that notify users' flows and automations."""

from typing import Any
from uuid import UUID, uuid4

from prefect.events import Event

from crossframe.options import check_plan_name
from crossframe.registry.writable import WritableStore
from crossframe.tasks.client import open_api_client

DATA_ARRIVED = "crossframe.data.arrived"
DATA_DRIFTED = "crossframe.data.drifted"
PLAN_EVENT_TEMPLATE = "crossframe.plan.{}"
RESOURCE_ID_TEMPLATE = "crossframe.plan.{}"
RESOURCE_ID_LABEL = "prefect.resource.id"
STORE_ID_LABEL = "crossframe.store.id"


def build_resource_labels(name: str, store_id: str | None) -> dict[str, str]:
    """Return the labels that identify a plan. Its resource ID alone is shared by every store that uses the name."""
    return {RESOURCE_ID_LABEL: RESOURCE_ID_TEMPLATE.format(check_plan_name(name))} | (
        {STORE_ID_LABEL: store_id} if store_id else {}
    )


def emit_event(
    event: str, name: str, store_id: str | None, payload: dict[str, Any], event_id: UUID | None = None
) -> None:
    """Return once the server has the event. Prefect's `emit_event` only queues it, and drops it on a failure."""
    resource: Any = build_resource_labels(name, store_id) | {"prefect.resource.name": name}
    message = Event(id=event_id or uuid4(), event=event, resource=resource, payload={"name": name, **payload})
    with open_api_client() as client:
        client.request("POST", "/events", json=[message.model_dump(mode="json")])


def publish_events(store: WritableStore, name: str) -> None:
    """Send the events in the registry's outbox. After a crash, an event may be sent again with the same ID."""
    if outbox := store.read_state(name).unsent:
        store_id = store.get_id()
        for outbox_event in outbox:
            emit_event(
                PLAN_EVENT_TEMPLATE.format(outbox_event.verdict), name, store_id, outbox_event.payload, outbox_event.id
            )
        store.mark_events_sent(name, outbox)
