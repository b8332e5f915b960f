"""Encode a table as numeric columns for modelling, with cross-fitting to prevent target leakage."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from crossframe.errors import Alert, CrossframeError, CrossframeWarning, LeakError, TrainingRowsWarning
from crossframe.release import RELEASE

if TYPE_CHECKING:
    from crossframe.coders.custom import coder
    from crossframe.encoder import CrossFrameEncoder
    from crossframe.io.databases import Database
    from crossframe.monitoring.drift import DriftReport
    from crossframe.options import DriftLimits, ReadOptions, RunOptions
    from crossframe.pipeline.backtesting import Backtest, backtest
    from crossframe.pipeline.design import design
    from crossframe.pipeline.result import Result
    from crossframe.prediction.model import Model, load_model
    from crossframe.registry.store import Store
    from crossframe.registry.version import Version
    from crossframe.serving.plan import Plan, load_plan
    from crossframe.serving.reading import read_table
    from crossframe.settings import Settings
    from crossframe.splits.cross_validation import CrossValidation
    from crossframe.splits.folds import SplitChoice

__version__ = RELEASE
__all__ = [
    "Alert",
    "Backtest",
    "CrossFrameEncoder",
    "CrossValidation",
    "CrossframeError",
    "CrossframeWarning",
    "Database",
    "DriftLimits",
    "DriftReport",
    "LeakError",
    "Model",
    "Plan",
    "ReadOptions",
    "Result",
    "RunOptions",
    "Settings",
    "SplitChoice",
    "Store",
    "TrainingRowsWarning",
    "Version",
    "backtest",
    "coder",
    "design",
    "load_model",
    "load_plan",
    "read_table",
]

# Imported on first use, so that the command line starts without pandas.
_LAZY_IMPORT_MODULES = {
    "Backtest": "pipeline.backtesting",
    "CrossFrameEncoder": "encoder",
    "CrossValidation": "splits.cross_validation",
    "Database": "io.databases",
    "DriftLimits": "options",
    "DriftReport": "monitoring.drift",
    "Model": "prediction.model",
    "Plan": "serving.plan",
    "ReadOptions": "options",
    "Result": "pipeline.result",
    "RunOptions": "options",
    "Settings": "settings",
    "SplitChoice": "splits.folds",
    "Store": "registry.store",
    "Version": "registry.version",
    "_unpickle_plan": "serving.plan",
    "backtest": "pipeline.backtesting",
    "coder": "coders.custom",
    "design": "pipeline.design",
    "load_model": "prediction.model",
    "load_plan": "serving.plan",
    "read_table": "serving.reading",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORT_MODULES:
        raise AttributeError(f"module 'crossframe' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"crossframe.{_LAZY_IMPORT_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
