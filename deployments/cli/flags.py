"""Command-line flags derived from the fields of the settings models.

A field's type determines the syntax of its flag. `Flag` metadata can override the metavar and the name.
"""

import argparse
from enum import Enum, auto
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from crossframe.errors import CrossframeError, format_value
from crossframe.utils.models import Flag, Model


class _Syntax(Enum):
    SWITCH = auto()  # --scale, --no-scale
    SCALAR = auto()  # --folds 10
    SCALAR_OR_FALSE = auto()  # --time sold, --time false
    SCALAR_OR_BOOLEAN = auto()  # --prune, --prune false, --prune 0.01
    REPEATED = auto()  # --outcome a --outcome b. Not split on commas, which a name may contain.
    LIST = auto()  # --exclude a,b
    PAIRS = auto()  # --pairs a:b,c:d
    MAPPING = auto()  # --types a=text,b=date
    SCALAR_OR_MAPPING = auto()  # --impute median, --impute a=0
    NESTED_MAPPING = auto()  # --column-limits a.shift=0.5


_DEFAULT_METAVARS = {
    _Syntax.LIST: "A,B,...",
    _Syntax.PAIRS: "A:B,...",
    _Syntax.MAPPING: "KEY=VALUE,...",
    _Syntax.SCALAR_OR_MAPPING: "VALUE|KEY=VALUE,...",
    _Syntax.NESTED_MAPPING: "KEY.SUBKEY=VALUE,...",
}


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    model: type[Model],
    prefix: str = "",
    excluded_fields: tuple[str, ...] = (),
) -> None:
    """Add an argument group with a flag for each field of `model`. `prefix` precedes the derived flag names."""
    group = parser.add_argument_group(title)
    for name, field in model.model_fields.items():
        if name in excluded_fields:
            continue
        help_text = str(field.description)
        if isinstance(field.default, str | int | float):
            help_text += f" Default: {field.default}."
        group.add_argument(
            _format_flag_name(name, field, prefix),
            dest=f"{model.__name__}.{name}",
            help=help_text.replace("%", "%%"),
            **_get_argparse_options(field),
        )


def apply_flags[Group: Model](base: Group, args: argparse.Namespace) -> Group:
    """Return `base` with the fields overridden whose flags are in `args`."""
    model = type(base)
    overrides = {}
    for name, field in model.model_fields.items():
        if (value := getattr(args, f"{model.__name__}.{name}", None)) is not None:
            overrides[name] = _parse_flag_value(name, field, value)
    return base.changed(**overrides)


def _list_union_members(annotation: Any) -> list[Any]:
    """Flatten unions and strip `Annotated`. None is omitted."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _list_union_members(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in _list_union_members(argument)]
    return [] if annotation is NoneType else [annotation]


def _infer_syntax(field: FieldInfo) -> _Syntax:
    members = _list_union_members(field.annotation)
    for member in members:
        if get_origin(member) is tuple:
            if len(members) > 1:
                return _Syntax.REPEATED
            return _Syntax.PAIRS if _has_origin(get_args(member)[0], tuple) else _Syntax.LIST
        if get_origin(member) is dict:
            if len(members) > 1:
                return _Syntax.SCALAR_OR_MAPPING
            return _Syntax.NESTED_MAPPING if _has_origin(get_args(member)[1], dict) else _Syntax.MAPPING
    if members == [bool]:
        return _Syntax.SWITCH
    if bool in members and str not in members:  # For a field that accepts strings, "true" is a string.
        return _Syntax.SCALAR_OR_BOOLEAN
    return _Syntax.SCALAR_OR_FALSE if Literal[False] in members else _Syntax.SCALAR


def _has_origin(annotation: Any, origin: type) -> bool:
    return any(get_origin(member) is origin for member in _list_union_members(annotation))


def _get_argparse_options(field: FieldInfo) -> dict[str, Any]:
    match _infer_syntax(field):
        case _Syntax.SWITCH:
            return {"action": argparse.BooleanOptionalAction}
        case _Syntax.SCALAR | _Syntax.SCALAR_OR_FALSE:
            return {"metavar": _get_metavar(field)}
        case _Syntax.SCALAR_OR_BOOLEAN:
            return {"metavar": _get_metavar(field), "nargs": "?", "const": "true"}
        case _:
            return {"metavar": _get_metavar(field), "action": "append"}


def _parse_flag_value(name: str, field: FieldInfo, value: Any) -> Any:
    """Convert argparse's `value` to the structure of the field's type. pydantic then converts the strings in it."""
    syntax = _infer_syntax(field)
    if syntax in (_Syntax.SWITCH, _Syntax.SCALAR, _Syntax.REPEATED):
        return value
    if syntax is _Syntax.SCALAR_OR_BOOLEAN:
        return {"true": True, "false": False}.get(value.lower(), value)
    if syntax is _Syntax.SCALAR_OR_FALSE:
        return False if value.lower() == "false" else value

    items = [item.strip() for occurrence in value for item in occurrence.split(",") if item.strip()]
    if syntax is _Syntax.LIST:
        return items
    if syntax is _Syntax.SCALAR_OR_MAPPING and len(items) == 1 and "=" not in items[0]:
        return items[0]
    separator = ":" if syntax is _Syntax.PAIRS else "="
    for item in items:
        if separator not in item:
            raise CrossframeError(
                f"{_format_flag_name(name, field)} cannot be {format_value(item)}. Write {_get_metavar(field)}"
            )
    if syntax is _Syntax.PAIRS:
        return [item.split(separator) for item in items]
    mapping = dict(item.split(separator, 1) for item in items)
    return _nest_dotted_keys(mapping) if syntax is _Syntax.NESTED_MAPPING else mapping


def _nest_dotted_keys(mapping: dict[str, str]) -> dict[str, dict[str, str]]:
    """Split each key at its last dot, because a column name may contain dots."""
    nested: dict[str, dict[str, str]] = {}
    for key, value in mapping.items():
        outer_key, _, inner_key = key.rpartition(".")
        nested.setdefault(outer_key, {})[inner_key] = value
    return nested


def _get_flag_metadata(field: FieldInfo) -> Flag:
    return next((item for item in field.metadata if isinstance(item, Flag)), Flag())


def _get_metavar(field: FieldInfo) -> str:
    return _get_flag_metadata(field).metavar or _DEFAULT_METAVARS.get(_infer_syntax(field), "VALUE")


def _format_flag_name(name: str, field: FieldInfo, prefix: str = "") -> str:
    return "--" + (_get_flag_metadata(field).name or prefix + name.replace("_", "-"))
