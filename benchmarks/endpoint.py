"""The endpoint's latency against an empty FastAPI route, and its responses during promotions and a killed trainer.

python benchmarks/endpoint.py [--requests 2000]
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from threading import Event

import numpy as np

import crossframe as cf
from crossframe.flows import retrain_flow

EXAMPLES = Path(__file__).parent.parent / "examples"
EMPTY_APP = """
import sys, uvicorn, fastapi
app = fastapi.FastAPI()
@app.post("/predict")
async def predict():
    return {}
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), log_level="warning")
"""
TRAINER = """
import sys, crossframe as cf
from crossframe.flows import retrain_flow
print(flush=True)
for seed in range(1, 100):
    settings = cf.Settings(outcome="spend", model="lightgbm", seed=seed, max_pairs=seed % 2)
    print(retrain_flow.run_without_server(sys.argv[1], "lightgbm", settings, sys.argv[2]), flush=True)
"""


@contextmanager
def start_server(*command):
    """Yield the loopback port of a server, whose `command` takes it as the last argument."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen(
        [*map(str, command), str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while True:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                assert server.poll() is None, "the server exited"
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def post_record(connection, record):
    connection.request("POST", "/predict", json.dumps(record).encode())
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def print_latencies(ports, records, request_count):
    """The servers take turns, so that changes in the machine's load affect all equally."""
    connections = {name: HTTPConnection("127.0.0.1", port) for name, port in ports.items()}
    latencies = {name: [] for name in ports}
    for index in range(request_count):
        for name, connection in connections.items():
            start = time.perf_counter()
            assert post_record(connection, records[index % len(records)])[0] == 200
            latencies[name].append(1000 * (time.perf_counter() - start))
    quantiles = {name: np.quantile(values, [0.5, 0.99]) for name, values in latencies.items()}
    print("| Server | Median, ms | 99th percentile, ms | Ratios to the empty route |\n|---|---|---|---|")
    for name, values in quantiles.items():
        print(f"| {name} | {values[0]:.2f} | {values[1]:.2f} | {(values / quantiles['empty']).round(1)} |")


def check_promotions(port, records, store):
    """Two clients post while a trainer promotes versions and is killed, and a rollback follows."""
    stopped = Event()

    def post_until_stopped():
        connection, responses = HTTPConnection("127.0.0.1", port), []
        while not stopped.wait(0.005):
            index = len(responses) % len(records)
            responses.append((index, *post_record(connection, records[index])))
        return responses

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(post_until_stopped) for _ in range(2)]
        try:
            command = [sys.executable, "-c", TRAINER, EXAMPLES / "orders.csv", store.root]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
                for _ in range(4):
                    trainer.stdout.readline()
                time.sleep(1)
                os.kill(trainer.pid, signal.SIGKILL)
            time.sleep(1)
            store.roll_back("lightgbm")
            time.sleep(2)
        finally:
            stopped.set()
    responses = [response for client in clients for response in client.result()]
    versions = {str(version): version for version in store.versions("lightgbm")}
    failure_count = sum(status != 200 for _, status, _ in responses)
    mismatch_count = sum(
        status == 200 and versions[body["version"]].predict_record(records[index])["prediction"] != body["prediction"]
        for index, status, body in responses
    )
    counts = dict(Counter(body["version"] for _, _, body in responses))
    print(
        f"{len(responses):,} requests by {counts}: {failure_count} failed, {mismatch_count} differ from their version"
    )
    print(f"After the rollback: {responses[-1][2]['version']}, and the store has {store.get('lightgbm')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2_000)
    args = parser.parse_args()
    records = json.loads(cf.read_table(EXAMPLES / "new_orders.csv").to_json(orient="records", date_format="iso"))
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        ports = {"empty": stack.enter_context(start_server(sys.executable, "-c", EMPTY_APP))}
        for model in ("linear", "lightgbm"):
            retrain_flow.run_without_server(
                str(EXAMPLES / "orders.csv"), model, cf.Settings(outcome="spend", model=model), root
            )
            command = Path(sys.executable).with_name("crossframe"), "api", "--plan", model, "--store", root, "--port"
            ports[model] = stack.enter_context(start_server(*command))
        print_latencies(ports, records, args.requests)
        check_promotions(ports["lightgbm"], records, cf.Store(root))


if __name__ == "__main__":
    main()
