"""Retrain on real tables cycle by cycle, with corrupt loads, repairs and late labels, and check for drift.

python benchmarks/replay.py DATA [--tables kick covid] [--window 0 3] [--only loads labels] [--rows N] [--verbose]
"""

import argparse
import itertools
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from common import iter_real_tables

import crossframe as cf
from crossframe.flows import retrain_flow

FIRST_CYCLES = 3
CYCLE_LENGTHS = {"flights": "M", "kick": "M", "covid": "W", "wages": "Y"}
# The days after which an event is known, at least and at most. A non-event is known after the latter.
LABEL_DELAYS = {"kick": (15, 120), "covid": (2, 14)}
LATE_LABEL_FORMS = ("null", "dropped", "zero")


class Replay:
    """One table in time order, the cycle of each row, and a store."""

    def __init__(self, args, name, directory):
        self.entry, frame = next(iter_real_tables(args.data, [name], ["dated"]))
        frame = frame.sample(min(args.rows or len(frame), len(frame)), random_state=0)
        self.frame = frame.sort_values(self.entry["time_column"], kind="stable", ignore_index=True)
        times = self.frame[self.entry["time_column"]]
        self.times = times.dt.tz_convert("America/New_York").dt.tz_localize(None) if times.dt.tz else times
        self.cycle = pd.factorize(self.times.dt.to_period(CYCLE_LENGTHS[name]), sort=True)[0]
        self.path, self.store = Path(directory, "table.parquet"), cf.Store(Path(directory, "store"))
        self.outcome, self.is_verbose, self.tally = self.entry["outcome"], args.verbose, Counter()

    def retrain(self, table, cycle, load_kind, expects_live, **settings):
        table.to_parquet(self.path, index=False)
        settings = cf.Settings(outcome=self.outcome, **settings)
        version = retrain_flow.run_without_server(str(self.path), "replay", settings, self.store.root)
        is_unexpected = expects_live is not None and version.is_current != expects_live
        if self.is_verbose or is_unexpected:
            label = f"{'!' if is_unexpected else ' '} {self.entry['name']}, cycle {cycle + 1}, {load_kind}"
            print(f"{label}: {version.entry.status}: {version.entry.reason}", flush=True)
        return version


def define_corrupt_loads(table, entry, cycle, inputs):
    """Return a function for each kind of corrupt load. `inputs` are the live plan's, strongest first."""
    outcome, rng = entry["outcome"], np.random.default_rng(0)
    y, newest, all_rows = table[outcome], cycle == cycle.max(), np.ones(len(table), bool)
    inputs = [name for name in inputs if name != entry["time_column"] and table[name][newest].notna().mean() > 0.9]
    texts = [name for name in inputs if not pd.api.types.is_numeric_dtype(table[name])]
    numbers = [name for name in inputs if name not in texts and table[name].nunique() > 20]
    swapped = (numbers if len(numbers) > 1 else texts)[:2]

    def replace_values(rows, **columns):
        return table.assign(**{name: table[name].mask(rows, values) for name, values in columns.items()})

    def scale_outcome(rows, factor):
        return replace_values(rows, **{outcome: y * factor if entry["kind"] == "numeric" else 1 - y})

    def shuffle_outcome(rows):
        values = y.to_numpy(copy=True)
        values[rows] = rng.permutation(values[rows])
        return table.assign(**{outcome: values})

    return {
        "new outcomes tripled or flipped": lambda: scale_outcome(newest, 3),
        "loaded twice": lambda: pd.concat([table, table]),
        "new input in cents": lambda: replace_values(newest, **{numbers[0]: table[numbers[0]] * 100}),
        "outcomes in cents or flipped": lambda: scale_outcome(all_rows, 100),
        "new inputs swapped": lambda: replace_values(
            newest, **dict(zip(swapped, map(table.get, swapped[::-1]), strict=True))
        ),
        "a leaked column": lambda: table.assign(refund=y + rng.normal(0, y.std() / 3, len(y))),
        "new input all null": lambda: replace_values(newest, **{inputs[0]: None}),
        "half the rows lost": lambda: table[rng.random(len(table)) < 0.5],
        "new input replaced by the outcome": lambda: replace_values(newest, **{numbers[0]: y}),
        "outcomes shuffled": lambda: shuffle_outcome(all_rows),
        "new rows loaded twice": lambda: pd.concat([table, table[newest]]),
        "the cycle before missing": lambda: table[cycle != cycle.max() - 1],
        "new outcomes shuffled": lambda: shuffle_outcome(newest),
    }


def replay_loads(replay, window):
    """Precede each valid load by corrupt ones. Every fourth cycle, force a corrupt one live, for the next to repair.

    A rolling window also comes in another order each cycle, with the date of its export.
    """
    store, tally, kind_indices, needs_repair = replay.store, replay.tally, itertools.count(), False

    def export(table, cycle):
        export_time = pd.Timestamp("2030-01-01") + pd.Timedelta(days=30 * cycle)
        return table.sample(frac=1, random_state=cycle).assign(exported=export_time) if window else table

    for cycle in range(FIRST_CYCLES - 1, replay.cycle.max() + 1):
        in_window = (replay.cycle <= cycle) & (replay.cycle > cycle - (window or len(replay.cycle)))
        table, before, forced = replay.frame[in_window], store.current("replay"), None
        if before and not needs_repair:
            inputs = [name for name in before.importance["source"] if name in before.plan.required]
            loads = define_corrupt_loads(table, replay.entry, replay.cycle[in_window], inputs)
            for index in itertools.islice(kind_indices, 2):
                kind = list(loads)[index % len(loads)]
                version = replay.retrain(export(loads[kind](), cycle), cycle, kind, expects_live=False)
                tally.update(bad=1, bad_live=version.is_current)
                forced = version if kind.startswith("new") and cycle % 4 == 0 else forced
                if version.is_current:
                    store.roll_back("replay")
                    store.unpin("replay")
        if forced and cycle < replay.cycle.max():
            store.promote(store.get(str(forced)), "a mistake")
            needs_repair = True
            continue
        kind = "repair" if needs_repair else "good"
        version = replay.retrain(export(table, cycle), cycle, kind, expects_live=True)
        tally.update({kind: 1, f"{kind}_live": version.is_current})
        needs_repair = False
        if not version.is_current:  # As the message advises, so that one hold is counted once.
            store.promote(version, "the change is intended")
        following = replay.cycle == cycle + 1
        for _, batch in replay.frame[following].groupby(replay.times[following].dt.normalize()):
            tally.update(batches=1, drifted=bool(version.plan.drift(export(batch, cycle + 1)).drifted))


def replay_late_labels(replay, form, sets_delay):
    """Count live versions whose mean outcome, or mean prediction for the next cycle, is 25% from the mature rate."""
    frame, y, times = replay.frame, replay.frame[replay.outcome], replay.times
    low, high = LABEL_DELAYS[replay.entry["name"]]
    delays = pd.to_timedelta(np.where(y, np.random.default_rng(0).integers(low, high + 1, len(y)), high), "D")
    first_cycle = replay.cycle[times > times.min() + pd.Timedelta(days=high)].min() + FIRST_CYCLES - 1
    for cycle in range(first_cycle, replay.cycle.max(), 2):
        now = times[replay.cycle == cycle].max()
        is_pending = times + delays > now
        table = frame.assign(**{replay.outcome: y.mask(is_pending, 0 if form == "zero" else None)})
        table = table[(times <= now) & ~(is_pending & (form == "dropped"))]
        is_good = sets_delay or form == "null"
        settings = {"label_delay": f"{high}D"} if sets_delay else {}
        version = replay.retrain(
            table, cycle, f"{form} {settings}", True if is_good else None, model="linear", **settings
        )
        replay.tally.update(good=is_good, good_live=is_good and version.is_current, late=1)
        if version.is_current:
            prediction = version.predict(frame[replay.cycle == cycle + 1])["probability_1"].mean()
            mature_rate = y[times + pd.Timedelta(days=high) <= now].mean()
            rates = {"fitted": version.outcome[replay.outcome].mean(), "predicted": prediction}
            for name, rate in rates.items():
                if abs(rate / mature_rate - 1) > 0.25:
                    replay.tally.update([name])
                    print(
                        f"! {replay.entry['name']}, cycle {cycle + 1}, {form}: {name} {rate:.3f} for {mature_rate:.3f}"
                    )


def run_replay(args, name, function, *parameters):
    warnings.simplefilter("ignore")
    pa.set_cpu_count(1)
    with tempfile.TemporaryDirectory() as directory:
        function(replay := Replay(args, name, directory), *parameters)
    return replay.tally


COLUMNS = {
    "Good loads live": ("good_live", "good"),
    "Bad loads live": ("bad_live", "bad"),
    "Repairs live": ("repair_live", "repair"),
    "Live with a biased outcome": ("fitted", "late"),
    "Live with a biased prediction": ("predicted", "late"),
    "Days drifted": ("drifted", "batches"),
}


def format_row(label, tally):
    cells = (f"{tally[count]} of {tally[total]}" if tally[total] else "" for count, total in COLUMNS.values())
    return f"| {label} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the directory with manifest.json and dated/")
    parser.add_argument("--tables", nargs="+", choices=CYCLE_LENGTHS, default=list(CYCLE_LENGTHS))
    parser.add_argument("--window", nargs="+", type=int, default=[0, 3], help="cycles kept; 0 keeps all")
    parser.add_argument("--only", nargs="+", choices=["loads", "labels"], default=["loads", "labels"])
    parser.add_argument("--rows", type=int, help="sample a larger table down to this many rows")
    parser.add_argument("--verbose", action="store_true")
    args, replays = parser.parse_args(), {}
    for name, window in itertools.product(args.tables, args.window if "loads" in args.only else ()):
        replays[f"`{name}`, {f'last {window} cycles' if window else 'growing'}"] = name, replay_loads, window
    for name, form, sets_delay in itertools.product(args.tables, LATE_LABEL_FORMS, (False, True)):
        # With label_delay, the three forms leave the same rows, so one stands for all.
        if "labels" in args.only and name in LABEL_DELAYS and (form == "zero" or not sets_delay):
            label = f"`{name}`, pending rows {form}{', with `label_delay`' * sets_delay}"
            replays[label] = name, replay_late_labels, form, sets_delay
    with ProcessPoolExecutor() as pool:
        futures = {label: pool.submit(run_replay, args, *arguments) for label, arguments in replays.items()}
    print(f"| Replay | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    for label, future in futures.items():
        print(format_row(label, future.result()))
    print(format_row("All", sum((future.result() for future in futures.values()), Counter())))


if __name__ == "__main__":
    main()
