"""Accept the fields of a settings model as keyword arguments."""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any

from pydantic import BaseModel

from crossframe.settings import Settings
from crossframe.utils.docstrings import add_field_docs


def add_field_keywords[Function: Callable[..., Any]](model: type[BaseModel]) -> Callable[[Function], Function]:
    """Return a decorator that replaces `**keywords` with the fields of `model` in the signature and the docstring.

    Fields that the function declares as parameters are skipped.
    """

    def decorate(function: Function) -> Function:
        declared_parameters = {
            name: parameter
            for name, parameter in signature(function).parameters.items()
            if parameter.kind is not Parameter.VAR_KEYWORD
        }
        fields = {name: field for name, field in model.model_fields.items() if name not in declared_parameters}
        return add_field_docs(function, fields, declared_parameters.values())

    return decorate


def merge_settings(settings: Settings | dict[str, Any] | None, outcome: Any, keywords: Mapping[str, Any]) -> Settings:
    """Return `settings`, overridden by `keywords` and by `outcome` unless it is None."""
    overrides = dict(keywords) if outcome is None else {"outcome": outcome, **keywords}
    if not isinstance(settings, Settings):
        return Settings(**dict(settings or {}) | overrides)
    return settings.changed(**overrides) if overrides else settings
