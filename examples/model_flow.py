"""Your own model-training flow, started whenever crossframe promotes a plan.

With PREFECT_API_URL set as `crossframe serve` prints it:

    python examples/model_flow.py orders models
"""

import sys
from pathlib import Path

import statsmodels.api as sm
from prefect import flow, get_run_logger
from prefect.events import DeploymentEventTrigger

import crossframe as cf
from crossframe import flows


@flow(name="train-model", flow_run_name="model-for-{name}-{version}")
def train_model(name: str, version: int, store: str, output_directory: str) -> None:
    # A model belongs to one version of the plan, so it is pinned, and named after it.
    plan_version = cf.Store(store).get(f"{name}@{version}")
    scores = plan_version.score_frame
    x = plan_version.cross_frame[scores.loc[scores["recommended"], "variable"]]
    model = sm.OLS(plan_version.outcome[plan_version.plan.outcome.name], sm.add_constant(x)).fit()
    Path(output_directory).mkdir(exist_ok=True)
    model.params.to_json(Path(output_directory) / f"{plan_version}.json")
    get_run_logger().info("Fitted a model for %s, with R² %.3f.", plan_version, model.rsquared)


if __name__ == "__main__":
    plan_name, models = sys.argv[1:]
    on_promotion = DeploymentEventTrigger(
        expect={"crossframe.plan.promoted"},
        match=flows.get_event_match(plan_name),  # The plan and its served store, so that no other store starts a run.
        parameters={field: f"{{{{ event.payload.{field} }}}}" for field in ("name", "version", "store")},
    )
    train_model.serve(
        name=plan_name, triggers=[on_promotion], parameters={"output_directory": str(Path(models).resolve())}
    )
