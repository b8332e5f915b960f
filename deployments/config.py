"""The config file, in which an operator describes each data set once."""

from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BeforeValidator, Field, model_validator

from crossframe.deployments.environment import add_import_path
from crossframe.errors import CrossframeError, format_list, format_value, suggest_name
from crossframe.io.databases import Database
from crossframe.io.overwrites import check_no_overwrite
from crossframe.io.paths import to_absolute
from crossframe.options import DEFAULT_STORE, DriftLimits, ReadOptions, RunOptions, check_plan_name
from crossframe.settings import Settings
from crossframe.utils.models import Model


def _to_location_string(location: Any) -> Any:
    if isinstance(location, dict) and not {"url"} <= location.keys() <= {"url", "table", "query"}:
        raise CrossframeError("A database has a url, and a table or a query.")
    return str(Database(**location)) if isinstance(location, dict) else location


# A path, a URL, or a database's url with its table or query.
DataLocation = Annotated[str, BeforeValidator(_to_location_string)]


class Dataset(Model):
    """One data set. Paths are relative to the config file.

    The prepare deployment writes the features of `new_data` to `out`. If the settings have a model, the predict
    deployment writes its predictions to `predictions`, on `predict_schedule`.
    """

    data: DataLocation
    new_data: DataLocation | None = None
    out: DataLocation | None = None
    predictions: DataLocation | None = None
    settings: Settings = Settings()
    read: ReadOptions = ReadOptions()
    options: RunOptions = RunOptions()
    table_schema: str | None = None
    new_data_schema: str | None = None
    schedule: str | None = None
    predict_schedule: str | None = None
    timezone: str = "UTC"
    drift: DriftLimits = DriftLimits()
    retrain_on_drift: bool = True

    @property
    def outputs(self) -> dict[str, str]:
        return {field: value for field in ("out", "predictions") if (value := getattr(self, field))}

    @model_validator(mode="after")
    def _validate_predictions(self) -> Self:
        if (self.predictions or self.predict_schedule) and self.settings.model is None:
            raise ValueError("predictions and predict_schedule need a model: set model in settings")
        if self.predict_schedule and not (self.new_data and self.predictions):
            raise ValueError("predict_schedule needs new_data and predictions: set both")
        if self.predictions and self.predictions == self.out:
            raise ValueError("out and predictions would overwrite each other: give them different paths")
        return self


class Config(Model):
    store: str = DEFAULT_STORE
    datasets: dict[str, Dataset] = Field(min_length=1)

    @model_validator(mode="after")
    def _validate_dataset_names(self) -> Self:
        for name in self.datasets:
            check_plan_name(name)
        return self

    def list_sources(self) -> list[str]:
        """List every location that the config reads: data, new data and schema files."""
        return [path for dataset in self.datasets.values() for path in _get_source_paths(dataset).values()]

    def select_dataset(self, name: str | None) -> tuple[str, Dataset]:
        if name is None and len(self.datasets) > 1:
            raise CrossframeError(f"The config describes {format_list(self.datasets)}. Choose one with --name.")
        name = name or next(iter(self.datasets))
        if name not in self.datasets:
            raise CrossframeError(
                f"The config has no data set {format_value(name)}. {suggest_name(name, self.datasets)}"
            )
        return name, self.datasets[name]


def read_mapping(path: str) -> dict[str, Any]:
    """Read a YAML or JSON file, and make the modules in its directory importable, for coders and schemas."""
    try:
        content = yaml.safe_load(Path(path).read_bytes())
    except yaml.MarkedYAMLError as error:  # PyYAML's message quotes the line, which may contain a password.
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CrossframeError(f"Cannot read the config {path!r}: {error.problem}{line}.") from None
    except (OSError, yaml.YAMLError) as error:
        raise CrossframeError(f"Cannot read the config {path!r}: {error}") from None
    if not isinstance(content, dict):
        raise CrossframeError(f"The config {path!r} must be a YAML mapping, such as 'outcome: y'.")
    add_import_path(Path(path).resolve().parent)
    return {str(name): value for name, value in content.items()}


def load_config(path: str) -> Config:
    """Read a config, make its paths absolute, and check that no output would replace one of its sources."""
    config, directory = Config(**read_mapping(path)), Path(path).resolve().parent

    def resolve_paths(dataset: Dataset) -> Dataset:
        relative_paths = _get_source_paths(dataset) | dataset.outputs
        return dataset.changed(**{field: to_absolute(value, directory) for field, value in relative_paths.items()})

    config = Config(
        store=to_absolute(config.store, directory),
        datasets={name: resolve_paths(dataset) for name, dataset in config.datasets.items()},
    )
    for dataset in config.datasets.values():
        for output in dataset.outputs.values():
            check_no_overwrite(output, config.list_sources())
    return config


def _get_source_paths(dataset: Dataset) -> dict[str, str]:
    schemas = {field: getattr(dataset, field) or "" for field in ("table_schema", "new_data_schema")}
    files = {field: value for field, value in schemas.items() if value.endswith((".yaml", ".yml", ".json"))}
    return files | {field: getattr(dataset, field) for field in ("data", "new_data") if getattr(dataset, field)}
