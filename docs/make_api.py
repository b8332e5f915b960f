"""Generate docs/api.md from the docstrings."""

import inspect
from functools import cached_property
from pathlib import Path

from numpydoc.docscrape import NumpyDocString

import crossframe as cf
from crossframe import flows, testing

# Their docstrings make the forms.
FLOW_OBJECTS = ("train_flow", "retrain_flow", "prepare_flow", "predict_flow", "manage_flow")
MODELS = (cf.Settings, cf.ReadOptions)


def iter_public_objects():
    """Yield each public name with its object, and after each class its members that crossframe defines."""
    exports = {f"cf.{name}": getattr(cf, name) for name in cf.__all__}
    exports |= {f"flows.{name}": getattr(flows, name) for name in flows.__all__ if name not in FLOW_OBJECTS}
    for name, api_object in (exports | {"testing.check_coder": testing.check_coder}).items():
        yield name, api_object
        package_bases = [
            base for base in getattr(api_object, "__mro__", ()) if base.__module__.startswith("crossframe")
        ]
        members = {
            key: member for base in reversed(package_bases) for key, member in vars(base).items() if key[0] != "_"
        }
        for key, member in members.items():
            if inspect.isfunction(member) or isinstance(member, property | cached_property):
                yield f"{api_object.__name__}.{key}", member


def render_entry(name, api_object):
    doc = NumpyDocString(inspect.getdoc(api_object))
    lines = [f"{'##' if name[0].islower() else '###'} `{name}`", "", *doc["Summary"], ""]
    lines += [*doc["Extended Summary"], ""] if doc["Extended Summary"] else []
    # Settings are listed once, under their model.
    keyword_model = next(
        (model for model in MODELS if api_object not in MODELS and accepts_model_fields(model, doc)), None
    )
    for section in ("Parameters", "Attributes", "Returns", "Raises", "Warns"):
        items = [item for item in doc[section] if not (keyword_model and item.name in keyword_model.model_fields)]
        lines += [f"| {section} | |", "|---|---|", *map(render_row, items), ""] if items else []
        if section == "Parameters" and keyword_model:
            model_name = keyword_model.__name__
            lines += [
                f"It takes the fields of [`cf.{model_name}`](#cf{model_name.lower()}) as keywords.",
                "",
            ]
    return "\n".join(lines + (["```pycon", *doc["Examples"], "```", ""] if doc["Examples"] else []))


def accepts_model_fields(model, doc):
    return len({item.name for item in doc["Parameters"]} & set(model.model_fields)) > len(model.model_fields) / 2


def render_row(item):
    heading = ": ".join(filter(None, [item.name and f"`{item.name}`", item.type]))
    return f"| {heading} | {' '.join(item.desc)} |"


def render_page():
    header = (
        "# API reference\n\nGenerated from the docstrings by `python docs/make_api.py`. "
        "`cf` is `crossframe`, and `flows` and `testing` are its modules.\n"
    )
    return "\n".join([header, *(render_entry(*item) for item in iter_public_objects())])


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_page())
