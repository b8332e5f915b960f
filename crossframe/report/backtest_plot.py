"""Plot a backtest with Matplotlib."""

import pandas as pd
from matplotlib.figure import Figure

from crossframe.report.plot import NotebookFigure

_PANELS = {
    "Skill": {"skill": "On the period", "validated_skill": "In the training folds"},
    "Mean": {"mean_prediction": "Predicted", "mean_outcome": "Observed"},
}


def plot_backtest(by_period: pd.DataFrame) -> Figure:
    panels = {label: series for label, series in _PANELS.items() if series.keys() <= {*by_period}}
    figure = NotebookFigure(figsize=(7.5, 1 + 2.3 * len(panels)), layout="constrained")
    subplots = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (label, series) in zip(subplots, panels.items(), strict=True):
        for (column, name), style in zip(series.items(), ("o-", "s--"), strict=True):
            axes.plot(by_period["start"], by_period[column], style, label=name)
        axes.set(ylabel=label)
        axes.legend(frameon=False)
    subplots[0].axhline(0, color="grey", linewidth=1)
    subplots[-1].set(xlabel="Start of the period")
    subplots[-1].tick_params(axis="x", labelrotation=30)
    return figure
