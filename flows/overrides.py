"""Merge a run's parameters over its deployment's. An empty value overrides nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

from prefect.context import FlowRunContext
from pydantic import MISSING
from pydantic_core import to_jsonable_python

from crossframe.errors import CrossframeError, format_value
from crossframe.io.credentials import redact_secrets
from crossframe.tasks.deployment_record import get_base_parameters, get_current_deployment, get_record
from crossframe.utils.models import Model

# Values keyed by parameter name, or by group and field name: "data", "settings.exclude".
FlatParameters = dict[str, Any]

# Parameters that record why a run started. They are not part of the config.
RUN_METADATA = ("cause", "batch")


@dataclass(frozen=True)
class RunParameters:
    """A run's `values`, and a description of those that differ from the config."""

    values: dict[str, Any]
    override_message: str = ""


def flatten_parameters(parameters: Mapping[str, Any]) -> FlatParameters:
    flat: FlatParameters = {}
    for name, value in parameters.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{field}": field_value for field, field_value in value.items()}
        else:
            flat[name] = value
    return flat


def nest_parameters(flat: FlatParameters) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for key, value in flat.items():
        name, separator, field = key.partition(".")
        parameters[name] = parameters.get(name, {}) | {field: value} if separator else value
    return parameters


def extract_overrides(parameters: Mapping[str, Any]) -> FlatParameters:
    """Return the non-empty values, flattened."""
    overrides = {key: _convert_form_list(value) for key, value in flatten_parameters(parameters).items()}
    return {key: value for key, value in overrides.items() if not _is_empty(value)}


def format_overrides(overrides: FlatParameters, configured: FlatParameters) -> str:
    def format_masked(value: Any) -> str:
        # Redact first: a truncated URL could not be redacted.
        return format_value(redact_secrets(value) if isinstance(value, str) else value)

    return ", ".join(
        f"{key}={format_masked(value)}"
        + (f" (configured: {format_masked(configured[key])})" if key in configured else "")
        for key, value in overrides.items()
    )


def resolve_parameters(signature: Signature, provided: Mapping[str, Any]) -> RunParameters:
    """Merge the current run's `provided` parameters with those of its deployment, if it has one."""
    provided = {name: value for name, value in provided.items() if value is not MISSING}
    if (deployment := get_current_deployment()) is None:
        return RunParameters(provided)
    context = FlowRunContext.get()
    is_scheduled = bool(context and context.flow_run and context.flow_run.auto_scheduled)
    base = flatten_parameters(get_base_parameters(deployment))
    saved = extract_overrides(deployment.parameters) if get_record(deployment) else {}
    overrides = saved | extract_overrides(provided)
    values = nest_parameters(base | overrides)
    if is_scheduled and "cause" in signature.parameters:
        values.setdefault("cause", "schedule")

    configured = _get_defaults(signature) | base
    differing = {
        key: value for key, value in overrides.items() if key not in RUN_METADATA and value != configured.get(key)
    }
    persistent = {key: value for key, value in differing.items() if saved.get(key) == value}
    temporary = {key: value for key, value in differing.items() if key not in persistent}
    sentences = []
    if temporary and is_scheduled:
        sentences.append(
            f"This run's schedule overrides {format_overrides(temporary, base)}. No other run has these values."
        )
    elif temporary:
        sentences.append(
            f"This run overrides {format_overrides(temporary, base)}. The next scheduled run will not have these "
            "values: to keep them, change the config."
        )
    if persistent:
        sentences.append(f"The deployment's parameters override {format_overrides(persistent, base)} in every run.")
    return RunParameters(values, " ".join(sentences))


def build_arguments(signature: Signature, values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate each group of `values` as the model that is its parameter's default."""
    arguments = dict(values)
    for name, parameter in signature.parameters.items():
        if parameter.default is Parameter.empty and name not in values:
            raise CrossframeError(f"The parameter {name!r} is required. Set it in the run's form or in the config.")
        if isinstance(parameter.default, Model) and isinstance(values.get(name), dict):
            arguments[name] = type(parameter.default)(**values[name])
    return arguments


def _get_defaults(signature: Signature) -> FlatParameters:
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    return flatten_parameters(to_jsonable_python(defaults, serialize_unknown=True))


def _convert_form_list(value: Any) -> Any:
    """Drop the items that were added and left blank, and convert a list of entries to a mapping."""
    if not isinstance(value, list):
        return value
    items = [item for item in map(_convert_form_list, value) if not _is_empty(item)]
    if items and all(isinstance(item, dict) for item in items):
        return {entry.get("name", ""): entry.get("value") for entry in items}
    return items


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)
