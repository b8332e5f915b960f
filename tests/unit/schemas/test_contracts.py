import numpy as np
import pandas as pd
import pandera.polars
import pytest
from helpers import make_mixed_table

import crossframe as cf
from crossframe import schemas
from crossframe.schemas.validation import load_schema, validate_frame
from crossframe.splits.folds import Folds


def test_output_schemas_reject_invalid_frames():
    result = cf.design(make_mixed_table(), "y")
    for frame, schema in [
        (result.cross_frame.assign(size=np.inf), schemas.build_cross_frame_schema(result.plan)),
        (result.cross_frame.iloc[:, ::-1], schemas.build_cross_frame_schema(result.plan)),
        (result.score_frame.assign(leaks=True), schemas.SCORE_FRAME_SCHEMA),
        (schemas.build_fold_plan(Folds(np.arange(2), np.ones((2, 2), bool))), schemas.FOLD_PLAN_SCHEMA),
    ]:
        with pytest.raises(schemas.ValidationFailed):
            schemas.validate_frame(frame, schema)


def test_polars_schema_validates_pandas_frame():
    class Sizes(pandera.polars.DataFrameModel):
        size: float = pandera.polars.Field(gt=0)

    for schema in (Sizes, Sizes.to_schema()):
        validate_frame(pd.DataFrame({"size": [1.5, 2]}), load_schema(schema))
        with pytest.raises(cf.CrossframeError, match=r"'size' has .*-2.* in row 2"):
            validate_frame(pd.DataFrame({"size": [1.5, -2]}), schema)
        with pytest.raises(cf.CrossframeError, match="'size': it is absent"):
            validate_frame(pd.DataFrame({"sizes": [1.5]}), schema)
