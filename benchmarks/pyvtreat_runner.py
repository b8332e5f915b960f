"""Runs pyvtreat for the other benchmarks. It needs an environment of its own: see docs/benchmarks.md.

Reads one JSON request per line and answers each with one line.
"""

import json
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import vtreat


def make_treatment(request):
    params = {"filter_to_recommended": False, "sparse_indicators": False}
    if request.get("coders"):
        params["coders"] = set(request["coders"])
    common = {"outcome_name": request["outcome"], "params": vtreat.vtreat_parameters(params)}
    if request["kind"] == "binary":
        return vtreat.BinomialOutcomeTreatment(outcome_target=request["positive"], **common)
    numeric = request["kind"] == "numeric"
    return (vtreat.NumericOutcomeTreatment if numeric else vtreat.MultinomialOutcomeTreatment)(**common)


def handle_request(request):
    train, outcome = pd.read_parquet(request["train"]), request["outcome"]
    np.random.seed(0)
    times = []
    while len(times) < 3 and sum(times) < request.get("repeat_seconds", 1e-9):
        start = time.perf_counter()
        fitted = make_treatment(request)
        cross = fitted.fit_transform(train, train[outcome])
        times.append(time.perf_counter() - start)
    start = time.perf_counter()
    if "test" in request:
        prepared = fitted.transform(pd.read_parquet(request["test"]))
        times[0] += time.perf_counter() - start
        columns = [name for name in cross if name != outcome]
        np.savez(request["out"], train=cross[columns].to_numpy(float), test=prepared[columns].to_numpy(float))
    scores = fitted.score_frame_
    status = Path("/proc/self/status").read_text()
    return {
        "seconds": min(times),
        "peak_bytes": int(status.split("VmHWM:")[1].split()[0]) * 1024,
        "significance": scores.loc[scores["treatment"] == "impact_code", "significance"].tolist(),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    signal.alarm(int(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(handle_request(json.loads(line))), flush=True)
