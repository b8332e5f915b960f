"""The demo flow: vtreat's constant leak, reproduced, detected and removed."""

from pathlib import Path

from prefect import flow

from crossframe.demo import DemoResult
from crossframe.flows.connection import progress_logger, wait_for_task_run_history
from crossframe.tasks import demo


@flow(name="crossframe-demo", flow_run_name="constant-leak", persist_result=False)
def demo_flow(out: str = "crossframe-demo", seed: int = 0) -> list[DemoResult]:
    """Show how cross-validation itself can leak the outcome, and how crossframe prevents it.

    Args:
        out: The directory for the plot and the report.
        seed: The random seed.
    """
    progress_logger.info("Running the experiment")
    try:
        results = [demo.run_k_fold_demo(seed), demo.run_leave_one_out_demo(seed), demo.run_centered_demo(seed)]
        demo.write_demo_report(results, str(Path(out).resolve()))
        return results
    finally:
        wait_for_task_run_history()
