"""The flows. Functions such as `train` run them from Python, and the `*_flow` objects are for deploying."""

from crossframe.flows.api import get_event_match, notify_data_arrived, predict, prepare, retrain, train
from crossframe.flows.managing import manage_flow
from crossframe.flows.preparing import Prepared, predict_flow, prepare_flow
from crossframe.flows.retraining import retrain_flow
from crossframe.flows.training import train_flow

__all__ = [
    "Prepared",
    "get_event_match",
    "manage_flow",
    "notify_data_arrived",
    "predict",
    "predict_flow",
    "prepare",
    "prepare_flow",
    "retrain",
    "retrain_flow",
    "train",
    "train_flow",
]
