"""The HTTP endpoint for predictions."""

import logging
import socket
from collections.abc import Iterator
from itertools import islice
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from pydantic_core import from_json

from crossframe.deployments.live_model import LiveModel, LoadedVersion
from crossframe.errors import CrossframeError, format_value
from crossframe.prediction.model import Model
from crossframe.registry.store import Store
from crossframe.release import RELEASE
from crossframe.table.frame_adapter import match_column_names

_MAX_FAULTS = 20
_VERSION_HEADER = "Crossframe-Version"
_JSON_TYPES = {
    "number": ["number", "string", "null"],
    "date": ["string", "null"],
    "text": ["string", "number", "boolean", "null"],
}

# The location and the message of a fault in a request.
Fault = tuple[list[str | int], str]


def create_app(live_model: LiveModel, max_bytes: int, max_records: int) -> FastAPI:
    # FastAPI's documentation pages load scripts from another host.
    app = FastAPI(docs_url=None, redoc_url=None)

    @app.post("/predict", responses={413: {"description": "Too large"}, 422: {"description": "A field is invalid"}})
    async def predict(request: Request) -> Response:
        """Predict for one record, or for a list of records."""
        version, body = live_model.current, bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                return _reject_request(
                    version, 413, [([], f"The request exceeds {max_bytes:,} bytes. Send fewer records.")]
                )
        try:
            content = from_json(body)
        except ValueError as error:
            return _reject_request(version, 422, [([], f"The request is not JSON: {error}.")])
        if not isinstance(content, list):
            return _predict_records(version, [content], is_list=False)
        if len(content) > max_records:
            return _reject_request(version, 413, [([], f"The request exceeds {max_records:,} records. Send fewer.")])
        return await run_in_threadpool(_predict_records, version, content, is_list=True)

    @app.get("/health")
    async def get_health() -> Response:
        """Name the version that is served. The status is `stale` if the store's current version cannot be loaded."""
        error = live_model.error
        return _build_response(
            live_model.current, 200, {"status": "stale", "reason": error} if error else {"status": "ok"}
        )

    app.openapi = lambda: _build_openapi(app, live_model.current)  # type: ignore[method-assign]
    return app


def serve_predictions(store: Store, reference: str, host: str, port: int, max_bytes: int, max_records: int) -> None:
    """Serve `reference`, which is NAME or NAME@VERSION, until Ctrl-C or SIGTERM."""
    if min(max_bytes, max_records) < 1:
        raise CrossframeError("--max-bytes and --max-records must be at least 1.")
    live_model = LiveModel(store, reference)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise CrossframeError(f"Cannot listen on {host}, port {port}: {error}. Set --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # A response is sent as two writes.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("crossframe").setLevel(logging.INFO)
    print(
        f"Serving {live_model.current.name} on http://{host}:{listener.getsockname()[1]}. Stop with Ctrl-C.", flush=True
    )
    config = uvicorn.Config(create_app(live_model, max_bytes, max_records), log_level="warning")
    with listener, live_model.follow_store():
        uvicorn.Server(config).run([listener])


def _predict_records(version: LoadedVersion, records: list[Any], is_list: bool) -> Response:
    model = version.model
    try:
        if not any(fault for record in records for fault in _iter_structure_faults(model, record)):
            predictions = model._predict_records(records) if records else []
            return _build_response(version, 200, {"predictions": predictions} if is_list else predictions[0])
    except CrossframeError:
        pass
    faults = (
        ([index, *location] if is_list else location, message)
        for index, record in enumerate(records)
        for location, message in list(_iter_structure_faults(model, record)) or _iter_value_faults(model, record)
    )
    return _reject_request(version, 422, list(islice(faults, _MAX_FAULTS)))


def _iter_structure_faults(model: Model, record: Any) -> Iterator[Fault]:
    if not isinstance(record, dict):
        yield [], "A record is a JSON object, with a field for each column."
        return
    for input_ in model.plan.used_inputs:
        value = record.get(input_.column)
        if isinstance(value, dict) or (isinstance(value, list) and not input_.is_list):
            yield [input_.column], f"The field {format_value(input_.column)} must hold one value."


def _iter_value_faults(model: Model, record: dict[str, Any]) -> Iterator[Fault]:
    """Find the fields that fail alone, in a record whose other fields are null."""
    empty_record = dict.fromkeys(model._feature_plan.required)
    aliases = match_column_names(record, model.plan.known_columns)
    record = {aliases.get(name, name): value for name, value in record.items()}
    for name in dict.fromkeys([*empty_record, model.plan.outcome.exposure]):
        try:
            if name in record:
                model.predict_record(empty_record | {name: record[name]})
            elif name in empty_record:
                yield [name], f"The field {format_value(name)} is required. Give null for a missing value."
        except CrossframeError as error:
            yield [str(name)], str(error)


def _reject_request(version: LoadedVersion, status: int, faults: list[Fault]) -> Response:
    """Respond in the format of FastAPI's own validation errors."""
    details = [{"loc": ["body", *location], "msg": message} for location, message in faults]
    return _build_response(version, status, {"detail": details})


def _build_response(version: LoadedVersion, status: int, content: dict[str, Any]) -> Response:
    return JSONResponse({"version": version.name} | content, status, {_VERSION_HEADER: version.name})


def _build_openapi(app: FastAPI, version: LoadedVersion) -> dict[str, Any]:
    """Describe the fields of the version that is being served."""
    model, plan = version.model, version.model.plan
    fields: dict[str, Any] = {
        input_.column: {"type": _JSON_TYPES[input_.type] + ["array"] * input_.is_list} for input_ in plan.inputs
    }
    fields |= {plan.outcome.exposure: {"type": "number", "minimum": 0}} if plan.outcome.exposure else {}
    record = {"type": "object", "properties": fields, "required": model._feature_plan.required}
    prediction = {name: {"type": "number"} for name in model.columns}
    predictions = {"predictions": {"type": "array", "items": {"type": "object", "properties": prediction}}}
    responses = [
        {"type": "object", "properties": {"version": {"type": "string"}} | body, "required": ["version", *body]}
        for body in (prediction, predictions)
    ]
    document = get_openapi(title=f"crossframe: {version.name}", version=RELEASE, routes=app.routes)
    operation = document["paths"]["/predict"]["post"]
    request_schema = {"oneOf": [record, {"type": "array", "items": record}]}
    operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": request_schema}}}
    operation["responses"]["200"]["content"] = {"application/json": {"schema": {"oneOf": responses}}}
    return document
