"""Show a pydantic model's fields in `help()`, so that each is described once."""

import textwrap
from collections.abc import Iterable, Mapping
from inspect import Parameter, Signature, cleandoc
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo


def add_field_docs[Target](
    target: Target, fields: Mapping[str, FieldInfo], leading_parameters: Iterable[Parameter] = ()
) -> Target:
    """Substitute `fields` for `{fields}` in the docstring, and append them to `leading_parameters` as the signature."""
    entries = "\n".join(_format_field_entry(name, field) for name, field in fields.items())
    keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=_get_default(field)) for name, field in fields.items()]
    target.__doc__ = cleandoc(target.__doc__ or "").replace("{fields}", entries)
    target.__signature__ = Signature([*leading_parameters, *keywords])  # type: ignore[attr-defined]
    return target


def _get_default(field: FieldInfo) -> Any:
    return field.get_default(call_default_factory=True)


def _format_field_entry(name: str, field: FieldInfo) -> str:
    default = "optional" if _get_default(field) is None else f"default {_get_default(field)!r}"
    description = textwrap.indent(textwrap.fill(" ".join(str(field.description).split()), 108), "    ")
    return f"{name} : {_format_annotation(field.annotation)}, {default}\n{description}"


def _format_annotation(annotation: Any) -> str:
    """Format a type annotation in numpydoc style, such as `list of str`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _format_annotation(arguments[0])
    if origin is Literal:
        return "{" + ", ".join(map(repr, arguments)) + "}"
    if origin in (Union, UnionType):
        return " or ".join(_format_annotation(argument) for argument in arguments if argument is not NoneType)
    if origin is tuple:
        return (
            f"list of {_format_annotation(arguments[0])}"
            if arguments[-1] is ...
            else f"({', '.join(map(_format_annotation, arguments))})"
        )
    return "object" if annotation is Any else str((origin or annotation).__name__).lower()
