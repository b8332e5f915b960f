"""The demo's tasks."""

from crossframe import demo
from crossframe.io.paths import write_bytes
from crossframe.tasks import artifacts
from crossframe.tasks.decorators import io_task

run_k_fold_demo = io_task("k-fold")(demo.run_k_fold_demo)
run_leave_one_out_demo = io_task("leave-one-out")(demo.run_leave_one_out_demo)
run_centered_demo = io_task("cure")(demo.run_centered_demo)


@io_task("write-up")
def write_demo_report(results: list[demo.DemoResult], output_directory: str) -> None:
    image = demo.plot_results(results)
    write_bytes(f"{output_directory}/constant-leak.png", image)
    write_bytes(
        f"{output_directory}/constant-leak.txt",
        "\n\n".join(f"{result}\n\n{result.regression_summary}" for result in results).encode(),
    )
    artifacts.show_image("demo", "plot", "The constant coder against the outcome.", "image/png", image)
    for number, result in enumerate(results, 1):
        text = f"```\n{result}\n\n{result.regression_summary}\n```"
        artifacts.create_artifact("markdown", f"demo-{number}", result.title, text)
