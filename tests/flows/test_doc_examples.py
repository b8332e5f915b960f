"""The examples in the README and docs run."""

import doctest
import re
import shlex
import shutil

import pandas as pd
import pytest
from helpers import ROOT, extract_code_blocks

from crossframe.deployments.cli import main

pytestmark = pytest.mark.usefixtures("server")


@pytest.fixture
def checkout(tmp_path, monkeypatch, server):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", extract_code_blocks("python"), ids=range(len(extract_code_blocks("python"))))
def test_python_examples_run(code, checkout):
    exec(code, {"__name__": "example"})


def test_shell_examples_succeed(checkout):
    commands = re.findall(
        r"crossframe ((?:train|prepare|predict|backtest) examples/[^#\n]*|plans[^#\n]*)",
        "".join(extract_code_blocks("sh")),
    )
    assert len(commands) > 5
    for command in [commands[0], f"{commands[0]} --seed 1", *commands[1:]]:
        assert main(shlex.split(command)) == 0, command


class ApproximateOutputChecker(doctest.OutputChecker):
    """LightGBM's releases differ in their last digits."""

    def check_output(self, want, got, optionflags):
        decimal = r"-?\d+\.(\d+)"
        pairs = zip(re.finditer(decimal, want), re.finditer(decimal, got), strict=False)
        is_text_equal = re.sub(decimal, "#", want).split() == re.sub(decimal, "#", got).split()
        return is_text_equal and all(abs(float(a[0]) - float(b[0])) < 5 / 10 ** len(a[1]) for a, b in pairs)


def test_tutorial_output_matches_docs(checkout, tmp_path, capsys):
    namespace, runner = {}, doctest.DocTestRunner(ApproximateOutputChecker())
    steps = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    for language, block in steps:
        if language == "pycon":
            examples = doctest.DocTestParser().get_doctest(block, namespace, "tutorial", None, None)
            with pd.option_context("display.width", 120, "display.max_columns", 20):
                assert runner.run(examples, clear_globs=False).failed == 0
            namespace = examples.globs
        elif language == "text":
            assert (tmp_path / "examples/export.csv").read_text().startswith(block)
        elif language == "yaml":
            (tmp_path / "nightly.yaml").write_text(block)
        else:
            for command, stdout in re.findall(r"\$ crossframe (.*)\n([^$]*)", block):
                # `serve` blocks, so here it only writes prefect.yaml.
                assert main(shlex.split(command) + ["--prefect-yaml", "prefect.yaml"] * ("serve" in command)) == 0
                assert capsys.readouterr().out.startswith(stdout.partition("...")[0])
    assert "0 3 * * *" in (tmp_path / "prefect.yaml").read_text()
    assert runner.tries > 25
