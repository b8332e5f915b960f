"""The list of built-in coders, and the selection of coders for a design."""

from pkgutil import resolve_name
from typing import Any

from crossframe.coders.base import Coder
from crossframe.coders.custom import make_custom_coder
from crossframe.coders.search.formula_parser import parse_formula
from crossframe.errors import CrossframeError, format_list, format_value, suggest_name
from crossframe.settings import FitSettings, Kind
from crossframe.utils.models import is_non_default

# The order here is the order of each source column's features in the output.
_CODER_IMPORT_PATHS = (
    "unsupervised:CLEAN",
    "unsupervised:DATE",
    "unsupervised:MISSING",
    "level.effects:IMPACT",
    "level.effects:LOGIT",
    "level.effects:DEVIATION",
    "level.quantile:QUANTILE",
    "level.effects:PREVALENCE",
    "level.curve:CURVE",
    "level.trend:TREND",
    "additive.joint:ADJUSTED",
    "unsupervised:INDICATOR",
    "text.free_text:TEXT",
    "text.tags:TAGS",
    "text.coordinates:COORDINATES",
    "search.formula:FORMULA",
    "search.pairs:PAIR",
    "additive.joint:JOINT",
)

BUILT_IN_CODERS: tuple[Coder[Any], ...] = tuple(
    resolve_name(f"crossframe.coders.{import_path}") for import_path in _CODER_IMPORT_PATHS
)


def get_coder(name: str) -> Coder[Any]:
    """Return the built-in coder `name`. Any other name gets a placeholder with the properties of a custom coder."""
    return next((coder for coder in BUILT_IN_CODERS if coder.name == name), None) or make_custom_coder(
        name, lambda: None
    )


def check_coders(settings: FitSettings) -> None:
    """Raise `CrossframeError` for errors in the coder settings that can be detected without data."""
    built_in_names = [coder.name for coder in BUILT_IN_CODERS]
    for name in settings.coders or ():
        if name not in built_in_names:
            raise CrossframeError(
                f"Setting coders cannot hold {format_value(name)}. {suggest_name(name, built_in_names)}"
            )
    for coder in BUILT_IN_CODERS:
        if coder.name in settings.custom_coders:
            raise CrossframeError(
                f"The custom coder {format_value(coder.name)} has a built-in coder's name: rename it."
            )
    for name, formula in settings.formulas.items():
        parse_formula(name, formula)
    if settings.coders is None:
        return
    for setting in dict.fromkeys(setting for coder in BUILT_IN_CODERS for setting in coder.setting_names):
        reader_names = [coder.name for coder in BUILT_IN_CODERS if setting in coder.setting_names]
        if (
            getattr(settings, setting)
            and is_non_default(settings, setting)
            and not set(reader_names) & set(settings.coders)
        ):
            raise CrossframeError(f"{setting} needs the {' or '.join(reader_names)} coder: add it to coders.")


def select_coders(settings: FitSettings, kind: Kind) -> dict[str, Coder[Any]]:
    """Return the enabled built-in and custom coders by name, for an outcome of the given `kind`."""
    check_coders(settings)
    if settings.coders is None:
        coders = [coder for coder in BUILT_IN_CODERS if kind in coder.default_for]
    else:
        supported = [coder for coder in BUILT_IN_CODERS if kind in coder.default_for + coder.optional_for]
        if unsupported := sorted(set(settings.coders) - {coder.name for coder in supported}):
            outcome_description = "a design with no outcome" if kind == "none" else f"a {kind} outcome"
            raise CrossframeError(
                f"The coder {format_list(unsupported)} does not suit {outcome_description}. "
                f"Choose from {format_list((coder.name for coder in supported), 12)}."
            )
        coders = [coder for coder in supported if coder.name in settings.coders]
    coders += [make_custom_coder(name, function) for name, function in settings.custom_coders.items()]
    return {coder.name: coder for coder in coders}


def needs_squares(settings: FitSettings, kind: Kind) -> bool:
    return any(coder.needs_squares for coder in select_coders(settings, kind).values())
