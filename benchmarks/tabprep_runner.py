"""Runs TabPrep for the accuracy benchmark. It needs an environment of its own: see docs/benchmarks.md.

Reads one JSON request per line and answers each with one line.
"""

import json
import sys
import time
import warnings

import pandas as pd
from autogluon.features import generators

_MAX_ARITHMETIC_FEATURES = 300


def handle_request(request):
    train, test = (pd.read_parquet(request[part]) for part in ("train", "test"))
    y = train.pop(request["outcome"])
    levels = {name: pd.CategoricalDtype(train[name].dropna().unique()) for name in train.select_dtypes(object)}
    train, test = train.astype(levels), test[train.columns].astype(levels)
    common = {"target_type": request["kind"].replace("numeric", "regression"), "verbosity": 0}
    fitted = []

    def fit_generator(generator, x):
        fitted.append(generator)
        return generator.fit_transform(x, y)

    start = time.perf_counter()
    parts = [
        fit_generator(generators.GroupByFeatureGenerator(**common), train),
        fit_generator(generators.RandomSubsetFeatureCompressionGenerator(**common), train),
        fit_generator(generators.ArithmeticFeatureGenerator(max_new_feats=_MAX_ARITHMETIC_FEATURES, **common), train),
    ]
    crossed = fit_generator(generators.CategoricalInteractionFeatureGenerator(passthrough=True, **common), train)
    parts.append(fit_generator(generators.OOFTargetEncodingFeatureGenerator(**common), crossed))
    *independent, crossing, encoding = fitted
    new = [*(generator.transform(test) for generator in independent), encoding.transform(crossing.transform(test))]
    seconds = time.perf_counter() - start
    for name, frames in (("train", [train, *parts]), ("test", [test, *new])):
        frame = pd.concat(frames, axis=1)
        frame.loc[:, ~frame.columns.duplicated()].to_parquet(request[name])
    return {"seconds": seconds}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        print(json.dumps(handle_request(json.loads(line))), flush=True)
