"""The prediction methods of a `Result` and a `Version`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from crossframe.errors import CrossframeError

if TYPE_CHECKING:  # Serving only a plan does not import the model's code.
    from crossframe.prediction.model import Model


class ModelMixin:
    """Needs the attribute `model`."""

    def predict(self, frame: Any) -> Any:
        """Predict for a table of new rows, as `Model.predict` does.

        Parameters
        ----------
        frame : pandas, Polars or Arrow table
            New rows.

        Returns
        -------
        pandas, Polars or Arrow table
            `prediction`, or `probability_CLASS` for each class in sorted order.
        """
        return self.get_model().predict(frame)

    def predict_record(self, record: Mapping[Any, Any]) -> dict[str, float]:
        """Predict for one new row, as `Model.predict_record` does.

        Parameters
        ----------
        record : dict
            A value for each column that the plan reads.

        Returns
        -------
        dict
            The values that `predict` gives, by column.
        """
        return self.get_model().predict_record(record)

    def get_model(self) -> "Model":
        """Return `model`, or raise a `CrossframeError` if there is none.

        Returns
        -------
        Model
            The model.
        """
        model: Model | None = getattr(self, "model", None)
        if model is None:
            raise CrossframeError(f"{self} has no model. Train with the setting model, such as model='auto'.")
        return model
