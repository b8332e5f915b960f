"""Free text against TF-IDF, and coordinates against nearest neighbours, on the accuracy benchmark's splits.

python benchmarks/text_and_coordinates.py DATA/more
"""

import argparse
from pathlib import Path

import pandas as pd
from accuracy import encode_with_crossframe, sample_and_split
from common import iter_real_tables
from models import compute_model_skills, compute_skill
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline

TF_IDF = make_column_transformer((TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True), "review"))
CASES = {
    "food_reviews": (["review"], make_pipeline(TF_IDF, LogisticRegression(alpha=0.1, max_iter=500))),
    "ames": (["Latitude", "Longitude"], KNeighborsRegressor(10)),
}


def measure_table(entry, frame, seed):
    (columns, peer), outcome, kind = CASES[entry["name"]], entry["outcome"], entry["kind"]
    train, test = sample_and_split(frame[[*columns, outcome]], entry, seed)
    y, new_y = train[outcome], test[outcome]
    own_value = compute_model_skills(
        *encode_with_crossframe(train, test, outcome, kind), y, new_y, kind, ["linear", "lightgbm"]
    )
    peer_value = compute_skill(peer.fit(train[columns], y), test[columns], new_y, y, kind)
    return {"table": entry["name"], **own_value, "peer": peer_value}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with manifest.json")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    rows = [measure_table(*table, seed) for table in iter_real_tables(args.data, CASES) for seed in args.seeds]
    print(pd.DataFrame(rows).groupby("table").agg(["mean", "sem"]).round(3))


if __name__ == "__main__":
    main()
