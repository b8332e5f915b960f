"""The flows' parameters as forms in the Prefect UI.

A form holds overrides only, so no field has a default: the UI submits every default that it displays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature, getdoc, signature
from typing import Annotated, Any, Literal, get_args, get_origin

from prefect.utilities.callables import parameter_docstrings
from pydantic import MISSING, Field, WithJsonSchema

from crossframe.coders.registry import BUILT_IN_CODERS
from crossframe.flows.overrides import RUN_METADATA
from crossframe.settings import Settings
from crossframe.utils.models import Model

JsonSchema = dict[str, Any]

_COMMON_SETTING_TITLES = {
    "outcome": "Column to predict",
    "exclude": "Columns to leave out",
    "categorical": "Columns that hold labels",
    "key": "Columns that identify a row",
    "prune": "Drop columns with no signal",
}
_TAB_TITLES = {
    "array": "List",
    "boolean": "Yes or no",
    "integer": "Whole number",
    "number": "Number",
    "object": "By column",
    "string": "Text",
}


@dataclass(frozen=True)
class FormLayout:
    """The parameters that a form omits and requires, and the `hint` that follows the description of a scalar."""

    hidden: tuple[str, ...] = RUN_METADATA
    required: tuple[str, ...] = ()
    hint: str = " If empty, as configured."


def build_form_signature(function: Callable[..., Any], layout: FormLayout) -> Signature:
    """Return the signature of `function`, with each parameter annotated with its form's schema."""
    descriptions = parameter_docstrings(getdoc(function))
    parameters = []
    for name, parameter in signature(function).parameters.items():
        hint = "" if isinstance(parameter.default, Model) else layout.hint
        schema = None if name in layout.hidden else _build_schema(parameter)
        annotation = Annotated[Any, WithJsonSchema(schema), Field(description=descriptions[name] + hint)]
        default = Parameter.empty if name in layout.required else MISSING
        parameters.append(parameter.replace(default=default, annotation=annotation))
    return Signature(parameters)


def _build_schema(parameter: Parameter) -> JsonSchema:
    if isinstance(parameter.default, Model):
        return _build_group_schema(type(parameter.default))
    if get_origin(parameter.annotation) is Literal:
        return {"type": "string", "enum": list(get_args(parameter.annotation))}
    return {"type": "integer" if int in get_args(parameter.annotation) else "string"}


def _build_group_schema(model: type[Model]) -> JsonSchema:
    """The first tab accepts any object, which leaves validation to the model, after the merge with the config."""
    schemas = model.model_json_schema()["properties"]
    if "columns" in schemas:  # The limits of one column are the group's numeric fields.
        limits = {name: {"type": "number"} for name, schema in schemas.items() if schema["type"] == "number"}
        schemas["columns"]["additionalProperties"] = {"type": "object", "properties": _add_titles(limits)}
    fields = {name: _build_field_schema(schema) for name, schema in schemas.items()}
    tabs = {"Change": fields}
    if model is Settings:
        fields["coders"]["items"]["enum"] = [coder.name for coder in BUILT_IN_CODERS]
        common_fields = {name: fields[name] | {"title": title} for name, title in _COMMON_SETTING_TITLES.items()}
        tabs = {"Common": common_fields, "All": common_fields | fields | common_fields}
    branches = [
        {
            "type": "object",
            "title": title,
            "description": "An empty field keeps its configured value. Any other replaces that value, a list too.",
            "properties": _add_titles(tab),
        }
        for title, tab in tabs.items()
    ]
    return {"anyOf": [{"type": "object", "title": "As configured"}, *branches]}


def _add_titles(fields: dict[str, JsonSchema]) -> dict[str, JsonSchema]:
    """Give each field its position in the form, and a title if it has none."""
    return {
        name: {"title": name.capitalize()} | field | {"position": index}
        for index, (name, field) in enumerate(fields.items())
    }


def _build_field_schema(field: JsonSchema) -> JsonSchema:
    schema = {key: value for key, value in field.items() if key not in ("default", "anyOf")}
    branches = [branch for branch in field.get("anyOf", ()) if branch.get("type") != "null"]
    if len(branches) < 2:
        return _to_input(schema | next(iter(branches), {}))
    return schema | {"anyOf": [_to_input(branch) | {"title": _get_tab_title(branch)} for branch in branches]}


def _get_tab_title(branch: JsonSchema) -> str:
    is_choice = ("enum" in branch or "const" in branch) and branch["type"] != "boolean"
    return "Choose" if is_choice else _TAB_TITLES[branch["type"]]


def _to_input(schema: JsonSchema) -> JsonSchema:
    """Replace the schemas that the UI renders badly.

    A switch cannot be empty, and opening a constant's tab submits it, so both become selects. A mapping would be a
    JSON editor, so it becomes a list of entries, which `extract_overrides` converts back.
    """
    schema = dict(schema)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    elif schema.get("type") == "boolean":
        schema |= {"enum": [True, False], "x-enum-varnames": ["Yes", "No"]}
    elif value_schema := schema.pop("additionalProperties", None):
        entry = _add_titles({"name": {"type": "string"}, "value": _build_field_schema(value_schema)})
        schema |= {"type": "array", "items": {"type": "object", "properties": entry}}
    return schema
