"""The flow decorator: it keeps credentials from the server, and maps a `FlowOutcome` to the run's final state."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from inspect import signature, unwrap
from typing import Any, cast

from prefect import Flow, State, get_run_logger
from prefect.context import FlowRunContext
from prefect.logging import disable_run_logger
from prefect.states import Completed, Failed

from crossframe.errors import Alert, CrossframeError, ServerError
from crossframe.flows.connection import connect_to_server
from crossframe.flows.forms import FormLayout, build_form_signature
from crossframe.flows.overrides import build_arguments, resolve_parameters
from crossframe.flows.run_names import RunNameFormatter, append_run_summary, choose_run_name
from crossframe.io import credentials
from crossframe.io.databases import Database
from crossframe.registry.writable import WritableStore
from crossframe.tasks.client import open_api_client
from crossframe.tasks.deployment_record import get_current_deployment, get_record

_PATH_PARAMETERS = ("data", "store", "plan", "out", "batch", "table_schema")
_MAX_MESSAGE_LENGTH = 2000
_DEFAULT_LAYOUT = FormLayout()


@dataclass(frozen=True)
class FlowOutcome[Returned]:
    """A run's result, with the name and message of its final state.

    If `is_failed`, the state is Failed but the caller still gets `result`. If `should_raise`, it gets an `Alert`.
    `summary` is appended to the run's name.
    """

    result: Returned
    state_name: str
    message: str
    is_failed: bool = False
    should_raise: bool = False
    summary: str = field(kw_only=True)


class _FailedWithResult(Alert):
    """Wraps the result of a Failed state, whose data Prefect requires to be an exception."""


class RedactingFlow[**Arguments, Returned](Flow[Arguments, Returned]):
    def __call__(self, *args: Any, **kwargs: Any) -> Returned:  # type: ignore[override]
        # The parameters are sent to the server before the flow's own code runs.
        call_options = {name: kwargs.pop(name) for name in ("return_state", "wait_for") if name in kwargs}
        bound = signature(unwrap(self.fn)).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = _map_path_arguments(bound.arguments, credentials.replace_secrets_with_references)
        call: Any = super().__call__
        with connect_to_server():
            state = call(**arguments, **call_options | {"return_state": True})
        return cast(Returned, state if call_options.get("return_state") else _get_state_result(state))

    def run_without_server(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        """Run the same steps with no server, and no flow run."""
        with disable_run_logger():
            return cast(Returned, _get_state_result(cast(Any, self.fn(*args, **kwargs))))


def _get_state_result(state: State[Any]) -> Any:
    try:
        return state.result()
    except _FailedWithResult as error:
        return error.result


def crossframe_flow[**Arguments, Returned](
    name: str, format_run_name: RunNameFormatter, layout: FormLayout = _DEFAULT_LAYOUT
) -> Callable[[Callable[Arguments, FlowOutcome[Returned]]], RedactingFlow[Arguments, Returned]]:
    """Make a flow whose parameters are optional overrides. The function receives them merged with the config."""

    def decorate(function: Callable[Arguments, FlowOutcome[Returned]]) -> RedactingFlow[Arguments, Returned]:
        typed_signature = signature(function)

        def get_run_name() -> str:
            provided = cast(FlowRunContext, FlowRunContext.get()).parameters or {}
            return choose_run_name(format_run_name, resolve_parameters(typed_signature, provided).values)

        @wraps(function)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
            warnings: list[str] = []
            try:
                _redact_stored_parameters()
                provided = _map_path_arguments(
                    typed_signature.bind_partial(*args, **kwargs).arguments,
                    credentials.replace_secrets_with_references,
                )
                parameters = resolve_parameters(typed_signature, provided)
                warnings += filter(None, [parameters.override_message, _describe_store_mismatch(parameters.values)])
                for warning in warnings:
                    get_run_logger().warning("%s", warning)
                arguments = _map_path_arguments(
                    build_arguments(typed_signature, parameters.values), credentials.resolve_url
                )
                outcome = cast(Any, function)(**arguments)
                append_run_summary(outcome.summary)
                return _build_final_state(replace(outcome, message=" ".join([outcome.message, *warnings])))
            except CrossframeError as error:
                error.args = (credentials.redact_secrets(str(error)),)
                if not isinstance(error, ServerError):
                    append_run_summary(str(error))
                return Failed(message=" ".join([str(error)[:_MAX_MESSAGE_LENGTH], *warnings]), data=error)

        run.__signature__ = build_form_signature(function, layout)  # type: ignore[attr-defined]
        return RedactingFlow(
            run, name=name, flow_run_name=get_run_name, persist_result=False, validate_parameters=False
        )

    return decorate


def _describe_store_mismatch(parameters: dict[str, Any]) -> str:
    record = get_record(get_current_deployment())
    if record is None or parameters["store"] != record.store or WritableStore(record.store).get_id() == record.store_id:
        return ""
    return (
        f"The store {record.store!r} is not the one that was deployed, so its events start no runs. Deploy again from "
        "a machine that has this store."
    )


def _build_final_state(outcome: FlowOutcome[Any]) -> State[Any]:
    if outcome.is_failed or outcome.should_raise:
        error = (Alert if outcome.should_raise else _FailedWithResult)(outcome.message, outcome.result)
        return Failed(name=outcome.state_name, message=outcome.message, data=error)
    return Completed(name=outcome.state_name, message=outcome.message, data=outcome.result)


def _map_path_arguments(arguments: dict[str, Any], transform: Callable[[str], str]) -> dict[str, Any]:
    return {
        name: transform(str(value)) if name in _PATH_PARAMETERS and isinstance(value, str | Database) else value
        for name, value in arguments.items()
    }


def _redact_stored_parameters() -> None:
    """Redact the parameters of a run created in the UI or the API, which the server stored before this code ran."""
    context = FlowRunContext.get()
    if context and context.flow_run:
        stored_parameters = context.flow_run.parameters
        if (
            redacted := _map_path_arguments(stored_parameters, credentials.replace_secrets_with_references)
        ) != stored_parameters:
            with open_api_client() as client:
                client.update_flow_run(context.flow_run.id, parameters=redacted)
