"""Synthetic tables, and helpers that start processes and query Prefect."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import ClassVar

import httpx
import numpy as np
import pandas as pd

import crossframe as cf

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"
CLI_EXECUTABLE = str(Path(sys.executable).with_name("crossframe"))
VTREAT_CODERS = ["clean", "missing", "indicator", "prevalence", "impact", "deviation"]
WORDS = ["North", "south", "Mill", "river", "Old-Town", "größe", "park", "hill", "Bay", "gate", "farm", "O'Hare"]


GC_THRESHOLD = 50_000  # Prefect allocates so many objects that the default threshold slows every test.
# Unbatched, recording task runs takes as long as the flows do. A flush interval under 1 s makes the recorder spin.
SERVER_BATCHING_ENV = {
    f"PREFECT_SERVER_SERVICES_{service}_{setting}": value
    for service in ("TASK_RUN_RECORDER", "EVENT_PERSISTER")
    for setting, value in {"BATCH_SIZE": "200", "FLUSH_INTERVAL": "1"}.items()
}


# The shared server runs no deployments, and idle services cost CPU.
_UNUSED_SERVICES = ("CANCELLATION_CLEANUP", "FOREMAN", "LATE_RUNS", "PAUSE_EXPIRATIONS", "SCHEDULER", "TRIGGERS")
# A new client loads the CA bundle, which would dominate the cost of polling.
HTTP_CLIENT = httpx.Client(timeout=30, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def make_mixed_table(rows=600, seed=0, kind="numeric"):
    """Levels, free text, numbers, codes and dates, with missing values, a curve and an interaction."""
    effect_random, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    shop, colour = np.minimum(rng.geometric(0.12, rows), 39), rng.integers(3, size=rows)
    size, code, words = (rng.normal(size=rows), rng.integers(20, size=rows), rng.integers(12, size=(2, rows)))
    y = (
        effect_random.normal(size=40)[shop]
        + size**2
        + effect_random.normal(size=20)[code]
        + effect_random.normal(size=12)[words].sum(axis=0)
    )
    y += 3 * ((colour == 0) ^ (size > 0)) + rng.normal(size=rows)
    outcomes = {
        "numeric": y,
        "binary": np.where(y > 2.5, "yes", "no"),
        "multiclass": np.array(list("abc"))[np.searchsorted([1, 4], y)],
    }
    return pd.DataFrame(
        {
            "shop": np.where(rng.random(rows) < 0.05, None, np.char.add("s", shop.astype(str))),
            "colour": np.array(["red", "green", "blue"])[colour],
            "street": [f"{WORDS[first]} {WORDS[second]}" for first, second in words.T],
            "size": np.where(rng.random(rows) < 0.05, np.nan, size),
            "code": 1000 + 7 * code,
            "sold": pd.to_datetime(rng.integers(1.7e9, 1.8e9, rows), unit="s"),
            "y": outcomes[kind],
        }
    )


def make_listings_table(rows=1200, seed=0):
    """Free text, tags, coordinates, a ratio, a duration, a group-centered number, and a three-way interaction."""
    rng = np.random.default_rng(seed)
    words = rng.choice([*WORDS, "bright", "damp", "Größe", "garden", "view", "明るい部屋", "暗い部屋"], (rows, 5))
    genres, extras = (
        [list(rng.choice(tags, rng.integers(1, 4), replace=False)) for _ in range(rows)]
        for tags in (["Drama", "Comedy", "Sci-Fi", "War", "Film noir"], ["pool", "lift", "yard", "sea view"])
    )
    town, flags = rng.integers(6, size=rows), rng.integers(2, size=(3, rows))
    area, rate, (north, east) = rng.uniform(20, 200, rows), rng.lognormal(0, 0.4, rows), rng.random((2, rows))
    listed, days = rng.integers(18_000, 20_000, rows), rng.integers(60, size=rows)
    age = rng.normal(size=rows)
    y = (words == "bright").any(axis=1) * 2.0 - (words == "暗い部屋").any(axis=1) + np.sin(7 * north + 6 * east)
    y += [("War" in items) + ("pool" in extra_items) for items, extra_items in zip(genres, extras, strict=True)]
    y += 3 * (rate > 1) + 2 * (days > 30) + 3 * (abs(age) > 0.7) + 3 * flags[0] * flags[1] * (2 * flags[2] - 0.5)
    return pd.DataFrame(
        {
            "about": [", ".join(items) + "." for items in words],
            "genres": ["|".join(items) for items in genres],
            "extras": [list(map(str, items)) for items in extras],
            "town": np.char.add("t", town.astype(str)),
            "age": age + 4 * town,
            "area": area,
            "price (€)": area * rate,
            "pickupLat": 48 + north,
            "pickup_lon": 2 + east,
            "listed": pd.to_datetime(listed, unit="D"),
            "sold": pd.to_datetime(listed + days, unit="D"),
            **{name: np.array(["off", "on"])[flag] for name, flag in zip("abc", flags, strict=True)},
            "y": y + rng.normal(0, 0.5, rows),
        }
    )


def make_noise_table(rows, levels, seed=0, n_columns=1):
    rng = np.random.default_rng(seed)
    names = ["x"] if n_columns == 1 else [f"x{index}" for index in range(n_columns)]
    table = {name: np.char.add("v", rng.integers(levels, size=rows).astype(str)) for name in names}
    return pd.DataFrame(table | {"y": rng.normal(size=rows)})


def compute_level_mean(name, x, y, weights):
    return (y * weights).groupby(x).transform("sum") / weights.groupby(x).transform("sum")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=240):
    deadline, interval = time.monotonic() + timeout, 0.05
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval)
        interval = min(1.2 * interval, 0.5)
    return result


def is_healthy(url):
    with suppress(httpx.TransportError):
        return HTTP_CLIENT.get(url).is_success


@contextmanager
def start_process(*command, env=None, **options):
    """Run a program in a process group of its own, which ends with the block."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    process = subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), start_new_session=True, **options)
    try:
        yield process
    finally:
        for stop_signal in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop_signal)
                process.wait(30)


@contextmanager
def start_prefect_server(home, env=None):
    port = find_free_port()
    start = f"import gc, runpy; gc.set_threshold({GC_THRESHOLD}); runpy.run_module('prefect', run_name='__main__')"
    command = [sys.executable, "-c", start, "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui"]
    disabled_services = {f"PREFECT_SERVER_SERVICES_{service}_ENABLED": "false" for service in _UNUSED_SERVICES}
    environment = SERVER_BATCHING_ENV | disabled_services | {"PREFECT_HOME": str(home)} | (env or {})
    with start_process(*command, env=environment):
        wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}/api/health"))
        yield f"http://127.0.0.1:{port}/api"


def query_api(url, resource, **filters):
    response = HTTP_CLIENT.post(f"{url}/{resource}/filter", json=filters)
    return response.raise_for_status().json()


def get_last_run(url):
    return query_api(url, "flow_runs", sort="START_TIME_DESC", limit=1)[0]


def get_last_artifacts(url):
    result = query_api(url, "artifacts", flow_runs={"id": {"any_": [get_last_run(url)["id"]]}})
    return {artifact["key"]: artifact["data"] for artifact in result}


def get_last_tasks(url, until="publish"):
    """The latest flow run's task runs by name, once the server has recorded the one named `until`."""
    run = {"id": {"any_": [get_last_run(url)["id"]]}}

    def get_recorded():
        tasks = {task["name"]: task for task in query_api(url, "task_runs", flow_runs=run)}
        return until in tasks and all(task["end_time"] for task in tasks.values()) and tasks

    return wait_until(get_recorded)


def get_cached_task_names(tasks):
    return {name for name, task in tasks.items() if task["state_name"] == "Cached"}


PARTITION_TABLE = (
    make_mixed_table(1200)
    .assign(fold=np.arange(1200) % 4, w=np.linspace(0, 3, 1200))
    .sort_values("shop", ignore_index=True)
)


EXACT_SETTINGS = {
    "outcome": "y",
    "split": "given",
    "split_by": "fold",
    "weights": "w",
    "coders": [*VTREAT_CODERS, "date"],
    "rare_count": 2,
}


def write_partitions(directory, table=PARTITION_TABLE, partition_count=3):
    """Partitions that differ in their levels and number types, and one that is empty."""
    directory.mkdir(exist_ok=True)
    for index, rows in enumerate([*np.array_split(table.index, partition_count), []]):
        table.loc[rows].astype({"code": float if index % 2 else int}).to_parquet(
            directory / f"part-{index:02d}.parquet", index=False
        )
    return directory


def assert_version_matches_result(version, result, new=None):
    new = make_mixed_table(50, seed=1) if new is None else new
    for actual, expected in [
        (version.cross_frame, result.cross_frame),
        (version.score_frame, result.score_frame),
        (version.plan.prepare(new), result.plan.prepare(new)),
    ]:
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-9, atol=1e-9)


def kill_worker_once(name, x, y, weights):
    """Kill the Dask worker that first runs this, in the middle of a fold."""
    if marker := os.environ.get("KILL_MARKER_PATH"):
        try:
            Path(marker).touch(exist_ok=False)
        except FileExistsError:
            pass
        else:
            os.kill(os.getpid(), signal.SIGKILL)
    return y.groupby(x).transform("mean")


def design_cross_frame(**settings):
    return cf.design(make_mixed_table(), "y", **settings).cross_frame


def assert_serving(store, version):
    current = cf.Store(store).get("data")
    assert (current.number, len(cf.Store(store).versions("data"))) == (version.number, version.number)
    assert current.is_whole()
    assert len(current.plan.prepare(make_mixed_table(5, seed=1))) == 5


DOC_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(language):
    return [
        block for page in DOC_PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    ]


def make_duplicated_table(seed=0, n_rows=2000, duplicate_fraction=0.3, binary=False):
    """Noise, with a fraction of its rows duplicated. `size` identifies the original row."""
    table = make_noise_table(n_rows, 300, seed).assign(size=np.random.default_rng(seed + 1).normal(size=n_rows))
    table["y"] = table["y"] > 0 if binary else table["y"]
    return pd.concat([table, table.sample(frac=duplicate_fraction, random_state=0)], ignore_index=True)


def make_churn_table(customers=1500, rate=0.25, seed=0):
    """A row for each month until a customer leaves, which is independent of the inputs."""
    rng = np.random.default_rng(seed)
    lifetimes = rng.geometric(rate, customers)
    customer = np.repeat(np.arange(customers), lifetimes)
    tenure = np.arange(len(customer)) - np.repeat(np.cumsum(lifetimes) - lifetimes, lifetimes)
    return pd.DataFrame(
        {
            "customer": np.char.add("c", customer.astype(str)),
            "month": rng.integers(24, size=customers)[customer] + tenure,
            "size": rng.normal(size=len(customer)),
            "y": (tenure == lifetimes[customer] - 1) * 1,
        }
    )


def make_panel_table(n_days=270, n_stores=20, shock_sd=1.0, weekend_effect=2.0, seed=0):
    """Every store on every day. Each day has a shock that cannot be known in advance."""
    rng = np.random.default_rng(seed)
    day, store = np.divmod(np.arange(n_days * n_stores), n_stores)
    date = pd.Timestamp("2025-01-01") + pd.to_timedelta(day, "D")
    y = (
        rng.normal(size=n_stores)[store]
        + weekend_effect * (date.day_of_week >= 5)
        + shock_sd * rng.normal(size=n_days)[day]
    )
    return pd.DataFrame({"store": np.char.add("s", store.astype(str)), "date": date, "y": y + rng.normal(size=len(y))})


def make_sales_table(rows, seed=0, n_shops=200, effect_seed=99, noise_sd=1.0):
    effects, rng = np.random.default_rng(effect_seed).normal(size=n_shops), np.random.default_rng(seed)
    shop, x = rng.integers(n_shops, size=rows), rng.normal(size=rows)
    y = effects[shop] + x / 2 + noise_sd * rng.normal(size=rows)
    return pd.DataFrame({"shop": np.char.add("s", shop.astype(str)), "x": x, "y": y})


def concat_frames(*tables):
    return pd.concat(tables, ignore_index=True)


def shuffle_values(values):
    return np.random.default_rng(0).permutation(values)


def get_event_payloads(url, name, plan):
    """The payloads of a plan's events, oldest first."""
    api_filter = {"event": {"name": [name]}, "resource": {"id": [f"crossframe.plan.{plan}"]}, "order": "ASC"}
    return [event["payload"] for event in query_api(url, "events", filter=api_filter)["events"]]


def get_last_state(url):
    state = get_last_run(url)["state"]
    return state["type"], state["name"], state["message"]


@contextmanager
def start_http_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def make_status_handler(status):
    """A handler that gives every request one status, and keeps what was posted."""

    class Handler(BaseHTTPRequestHandler):
        posted: ClassVar = []

        def do_POST(self):
            self.posted.append(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            self.send_response(200 if self.path.endswith("/health") and status == 401 else status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    return Handler


# A coder that creates the file `started`, and blocks until the file `go` exists.
BLOCKING_CODER_SOURCE = """
import pathlib, time

def mean(name, x, y, weights):
    pathlib.Path("started").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.1)
    return y.groupby(x).transform("mean")
"""


def assert_no_leaked_secrets(server, directory, *outputs):
    run = get_last_run(server)

    def get_final_logs():
        result = query_api(server, "logs", logs={"flow_run_id": {"any_": [run["id"]]}})
        return any("Finished in state" in log["message"] and not log["task_run_id"] for log in result) and result

    get_recorded = [
        wait_until(get_final_logs),
        run,
        *(
            query_api(server, resource, flow_runs={"id": {"any_": [run["id"]]}})
            for resource in ("artifacts", "task_runs")
        ),
    ]
    content = str([get_recorded, outputs]).encode() + b"".join(
        file.read_bytes() for file in directory.rglob("*") if file.is_file()
    )
    assert [secret for secret in (b"hunter2", b"5ec2e7", b"AKIDEXAMPLE") if secret in content] == []


SETTINGS_BY_KIND = {
    "count": {"outcome": "y", "kind": "count", "exposure": "years"},
    "amount": {"outcome": "y", "kind": "amount", "exposure": "years"},
    "survival": {"outcome": "y", "kind": "survival", "duration": "years"},
    "multioutput": {"outcome": ["y", "years"]},
}


def make_policies_table(kind, rows=3000, seed=0, levels=12, effect_sd=0.6):
    """A table, and its true log ratios. Exposure and censoring differ by region, and counts are overdispersed."""
    effect_random, rng = np.random.default_rng(7), np.random.default_rng(seed)
    effects, typical_exposure = effect_random.normal(0, effect_sd, levels), effect_random.lognormal(0, 0.7, levels)
    region, age = rng.integers(levels, size=rows), rng.normal(size=rows)
    rate, years = np.exp(effects[region] + 0.4 * age), typical_exposure[region] * rng.lognormal(0, 0.5, rows)
    y = rng.poisson(rate * years * rng.gamma(3, 1 / 3, rows))
    if kind == "amount":
        y = rng.gamma(2 * y, 400)
    elif kind == "survival":
        lifetime = (rng.exponential(size=rows) / rate) ** 0.6
        y, years = (lifetime <= years).astype(int), np.minimum(lifetime, years)
    names = np.array([f"r{index}" for index in range(levels)])
    return pd.DataFrame({"region": names[region], "age": age, "years": years, "y": y}), pd.Series(effects, names)


def assert_held(version, code, text=""):
    assert (version.is_current, version.entry.status, version.entry.reason_code) == (False, "held", code)
    assert text in version.entry.reason


def assert_promoted(version, text=""):
    assert version.is_current, version.entry.reason
    assert text in version.entry.reason


def make_order_table(month_count, is_binary=False, rows_per_month=400):
    """Dated orders. A month has the same rows whatever `month_count` is."""
    store_effects, months = np.random.default_rng(7).normal(size=40), []
    for month in range(month_count):
        rng = np.random.default_rng([7, month])
        store, channel = rng.integers(40, size=rows_per_month), rng.integers(3, size=rows_per_month)
        score, price = rng.normal(size=rows_per_month).round(3), rng.uniform(5, 80, rows_per_month).round(2)
        signal = store_effects[store] + score + price / 25 + channel / 2 - 2
        days = 30 * month + np.sort(rng.integers(30, size=rows_per_month))
        columns = {
            "date": pd.Timestamp("2025-01-01") + pd.to_timedelta(days, "D"),
            "store": np.char.add("s", store.astype(str)),
            "channel": np.array(["web", "app", "phone"])[channel],
            "score": score,
            "price": price,
            "y": (signal + rng.logistic(size=len(days)) > 1.5) * 1.0
            if is_binary
            else signal + rng.normal(size=len(days)),
        }
        months.append(pd.DataFrame(columns))
    return concat_frames(*months)


def make_late_label_table(month_count, form):
    """An event is known within 60 days, and a non-event after 60. Pending rows are "null", "zero" or "dropped".

    `known` is when each label arrived, and is missing for a pending row.
    """
    table = make_order_table(month_count, is_binary=True)
    delays = np.where(table["y"], np.random.default_rng(0).integers(60, size=len(table)), 60)
    known = table["date"] + pd.to_timedelta(delays, "D")
    is_pending = known > table["date"].max()
    table = table.assign(y=table["y"].mask(is_pending, 0 if form == "zero" else np.nan), known=known.mask(is_pending))
    return table[~is_pending] if form == "dropped" else table
