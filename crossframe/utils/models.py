"""The base class of the settings models, and their shared field types."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
)

from crossframe.errors import CrossframeError, format_value, suggest_name
from crossframe.utils.docstrings import add_field_docs


@dataclass(frozen=True)
class Flag:
    """`Annotated` metadata that customizes a field's command-line flag. The flag's syntax follows from the type."""

    metavar: str | None = None
    name: str | None = None  # Without the leading dashes.


def as_name(label: Any) -> Any:
    """Convert a column label to a string, and pass None through."""
    return label if label is None else str(label)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Convert an iterable to a tuple, and wrap a string or scalar in one."""
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


Name = Annotated[str, BeforeValidator(as_name)]
Names = Annotated[
    tuple[Name, ...], BeforeValidator(as_tuple), AfterValidator(lambda names: tuple(dict.fromkeys(names)))
]


def _truncate_schema_description(schema: dict[str, Any]) -> None:
    """Keep only the docstring's first line, because UI forms already show each field's description."""
    schema["description"] = schema.get("description", "").partition("\n")[0]


class Model(BaseModel):
    """A frozen model that reports validation errors as a `CrossframeError`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        defer_build=True,
        json_schema_extra=_truncate_schema_description,
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise CrossframeError(self._format_validation_error(error)) from None

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Give their defaults to the fields that were added after the model was pickled."""
        defaults = type(self).model_construct().__dict__
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})

    def changed(self, **values: Any) -> Self:
        """Return a validated copy with some values replaced.

        Parameters
        ----------
        **values
            The new values, by name.

        Returns
        -------
        Self
            The copy.
        """
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | values)

    @classmethod
    def _format_validation_error(cls, error: ValidationError) -> str:
        """Return one line for each invalid value, with at most two reasons."""
        reasons_by_prefix: dict[str, list[str]] = {}
        for detail in error.errors():
            name = str(detail["loc"][0]) if detail["loc"] else ""
            reason = detail["msg"].removeprefix("Value error, ").rstrip(".")
            if detail["type"] == "extra_forbidden":
                prefix = f"Unknown setting {format_value(name)}. "
                reason = suggest_name(name, cls.model_fields)
            elif isinstance(detail.get("ctx", {}).get("error"), CrossframeError) or not name:
                prefix = f"In {name}: " if name else ""
            elif detail["type"] == "missing" and isinstance(detail["loc"][-1], int):
                prefix = f"Setting {name} cannot hold {format_value(detail['input'])}: "
                reason = "a pair needs two columns"
            elif detail["type"] == "missing":
                prefix = ""
                reason = f"The setting {format_value(name)} is needed"
            else:
                prefix = f"Setting {name} cannot be {format_value(detail['input'])}: "
            reasons_by_prefix.setdefault(prefix, []).append(reason)
        lines = (prefix + "; ".join(reasons[:2]) for prefix, reasons in reasons_by_prefix.items())
        return "\n".join(line if line.endswith((".", "?")) else f"{line}." for line in lines)


def extract_settings_group[Group: Model](settings: Model, group: type[Group]) -> Group:
    """Copy the fields of `group` from `settings`, without validating them again."""
    return group.model_construct(**{name: getattr(settings, name) for name in group.model_fields})


def is_non_default(settings: Model, name: str) -> bool:
    """Whether field `name` differs from its default.

    `model_fields_set` cannot tell, because UI forms and scikit-learn pass every default explicitly.
    """
    return bool(getattr(settings, name) != type(settings).model_fields[name].get_default(call_default_factory=True))


def document_model_fields[Group: Model](model: type[Group]) -> type[Group]:
    """Class decorator that lists the fields in the model's docstring and signature."""
    return add_field_docs(model, model.model_fields)
