"""The artifacts that link the Prefect UI together: a plan's status page, and a run's links."""

from contextlib import suppress

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey
from prefect.client.schemas.objects import Artifact
from prefect.exceptions import ObjectNotFound

from crossframe.registry.status import format_live_status, format_report_link, render_status_page
from crossframe.registry.version import Version
from crossframe.registry.writable import WritableStore
from crossframe.tasks.artifacts import build_artifact_key, create_artifact
from crossframe.tasks.client import open_api_client
from crossframe.tasks.deployment_record import MANAGE_FLOW, RETRAIN_FLOW, find_deployment, get_record
from crossframe.tasks.events import STORE_ID_LABEL


def find_or_create_status_path(store: WritableStore, name: str) -> str:
    """Return the UI's path to the status of `name`, which `store` has deployed."""
    with open_api_client() as client:
        artifact = _find_or_create_artifact(client, build_artifact_key(name, "status"), store.get_id())
    return f"/artifacts/artifact/{artifact.id}"


def show_status(store: WritableStore, name: str) -> None:
    """Update the artifact with the live version and the history of `name`. Its ID stays, so links to it last.

    Keys are global to the server. If another store has deployed `name`, this store's key includes its ID.
    """
    record = get_record(find_deployment(RETRAIN_FLOW, name))
    store_id = store.get_id()
    is_deployed = record is not None and record.store_id == store_id
    if not (is_deployed or store.versions(name)):
        return
    key = build_artifact_key(name, f"status-{store_id}" if record and not is_deployed else "status")
    report_url = record.report_url if record and is_deployed else None
    manage_link = _format_manage_link(name) if is_deployed else None

    def render_content() -> tuple[str, str]:
        return render_status_page(store, name, report_url, manage_link), format_live_status(store, name)

    with open_api_client() as client:
        artifact = _find_or_create_artifact(client, key, store_id)
        written = artifact.data, artifact.description
        # Render again after writing, in case this write has replaced another process's newer one.
        while (content := render_content()) != written:
            client.update_artifact(artifact.id, ArtifactUpdate(data=content[0], description=content[1]))
            written = content


def show_links(version: Version) -> None:
    """Give the current run links to the report of `version` and, if it is deployed, to its status and its actions."""
    store, record = WritableStore(version.store), get_record(find_deployment(RETRAIN_FLOW, version.name))
    if record and record.store_id == store.get_id():
        links = [
            format_report_link(version, record.report_url),
            f"[Which version is live]({find_or_create_status_path(store, version.name)})",
            _format_manage_link(version.name),
        ]
    else:
        links = [format_report_link(version, None)]
    # The UI shows a description on the artifact's card, and its data only after another click.
    text = "\n".join(f"- {link}" for link in links if link)
    create_artifact("markdown", build_artifact_key(version.name, "report"), text, text)


def _format_manage_link(name: str) -> str | None:
    deployment = find_deployment(MANAGE_FLOW, name)
    return f"[Approve, roll back, pin or unpin](/deployments/deployment/{deployment.id}/run)" if deployment else None


def _find_or_create_artifact(client: SyncPrefectClient, key: str, store_id: str) -> Artifact:
    """Return the oldest artifact with `key` and the store's label, and delete any that a concurrent call created.

    It belongs to no flow run, because Prefect deletes a run's artifacts with the run.
    """
    label = {STORE_ID_LABEL: store_id}
    artifacts = client.read_artifacts(artifact_filter=ArtifactFilter(key=ArtifactFilterKey(any_=[key])))
    labelled = sorted((item for item in artifacts if item.metadata_ == label), key=lambda item: str(item.created))
    if not labelled:
        return client.create_artifact(ArtifactCreate(key=key, type="markdown", data="", metadata_=label))
    for duplicate in labelled[1:]:
        with suppress(ObjectNotFound):
            client.delete_artifact(duplicate.id)
    return labelled[0]
