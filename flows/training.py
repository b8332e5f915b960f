"""The train flow: validate, split, fit the folds in parallel, score, audit, assemble and publish."""

from typing import Any

from crossframe.flows.build import find_or_build_version, finish_run, make_request
from crossframe.flows.decorator import FlowOutcome, crossframe_flow
from crossframe.flows.runtime import open_run
from crossframe.options import DEFAULT_STORE, ReadOptions, RunOptions
from crossframe.registry.decision import GateDecision
from crossframe.registry.state import ReasonCode
from crossframe.registry.version import Version
from crossframe.settings import Settings


@crossframe_flow("crossframe-train", lambda parameters: f"train-{parameters.get('name')}")
def train_flow(
    data: str,
    name: str,
    settings: Settings = Settings(),
    store: str = DEFAULT_STORE,
    read: ReadOptions = ReadOptions(),
    options: RunOptions = RunOptions(),
    table_schema: Any = None,
) -> FlowOutcome[Version]:
    """Design a treatment for a table, and make it the current version under a name, unless another is pinned.

    Args:
        data: A file, a directory or glob of partitions, or a database as URL#TABLE or URL#QUERY.
        name: The plan's name in the store.
        settings: How to treat the table.
        store: The directory or URL that holds plans and the cache.
        read: Options for parsing the data.
        options: Options for the run, such as its runner and workers.
        table_schema: Your own pandera schema, as module:name or a YAML file.
    """
    with open_run(name, store, options) as run:
        request = make_request(run, data, read, settings, table_schema)
        version = find_or_build_version(run, request)
        was_decided = False
        while not was_decided and not run.store.get(str(version)).is_current:
            decision = GateDecision("promoted", "trained", code=ReasonCode.TRAINED)
            was_decided = run.store.record_decision(version, run.store.current(name), decision, request.read_time)
        return finish_run(run, version, was_decided)
