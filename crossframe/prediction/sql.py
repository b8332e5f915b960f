"""Extend a plan's query by a linear model."""

from crossframe.plan.backends.sql.dialects import Dialect, format_double
from crossframe.plan.backends.sql.query import build_sum
from crossframe.plan.backends.sql.reading import quote_source_column
from crossframe.plan.backends.sql.stages import Stage
from crossframe.prediction.predictors import LinearPredictor
from crossframe.settings import Kind

_MAX_EXPONENTS = {"binary": 30, "multiclass": 300}  # As in the families. Databases raise on overflow and underflow.


def compile_linear_model(
    predictor: LinearPredictor,
    kind: Kind,
    exposure: str | None,
    dialect: Dialect,
    stages: list[Stage],
    features: list[str],
) -> list[str]:
    """Append to `stages`, and return SQL for each target's prediction. `features` has the SQL of each feature."""
    used = predictor.coefficients.any(axis=0).nonzero()[0].tolist()
    stages.append(Stage({f"feature_{index}": f"CAST({features[index]} AS {dialect.double_type})" for index in used}))
    clipped = {
        index: dialect.clip_value(f"feature_{index}", predictor.low[index], predictor.high[index]) for index in used
    }
    sums = [
        build_sum([format_double(intercept), *(f"{clipped[index]} * {format_double(row[index])}" for index in used)])
        for intercept, row in zip(predictor.intercepts, predictor.coefficients, strict=True)
    ]
    links = [f"link_{index}" for index in range(len(sums))]
    stages.append(
        Stage({link: f"CAST({value} AS {dialect.double_type})" for link, value in zip(links, sums, strict=True)})
    )
    if kind in ("numeric", "multioutput"):
        return links

    def exponentiate(value: str) -> str:
        bound = _MAX_EXPONENTS.get(kind, 150)
        return f"EXP({dialect.clip_value(value, -bound, bound)})"

    if kind == "binary":
        return [f"1 / (1 + {exponentiate(f'(0 - {links[0]})')})"]
    if kind == "multiclass":
        stages.append(Stage({link: exponentiate(link) for link in links}))
        stages.append(Stage({"total_0": build_sum(links)}))
        return [f"{link} / total_0" for link in links]
    if exposure is None:
        return [exponentiate(links[0])]
    stages[0].columns["exposure_0"] = f"CAST({quote_source_column(dialect, exposure)} AS {dialect.double_type})"
    return [f"{exponentiate(links[0])} * exposure_0"]
