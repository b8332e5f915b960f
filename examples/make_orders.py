"""Writes the synthetic example tables beside this file."""

from pathlib import Path

import numpy as np
import pandas as pd


def make_orders(rows, seed):
    """Orders whose spend depends on shop, product, channel, weekday and basket size, and not on colour."""
    effect_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    weights = 1 / np.arange(1, 151)
    shop, product = rng.choice(150, rows, p=weights / weights.sum()), rng.integers(12, size=rows)
    channel, basket = rng.choice(["web", "app", "till"], rows), rng.gamma(2, 2, rows).round(1)
    ordered = pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.integers(365, size=rows), "D")
    spend = 50 + effect_rng.normal(0, 8, 150)[shop] + effect_rng.normal(0, 4, 12)[product] + 9 * np.log1p(basket)
    spend += 5 * (ordered.day_of_week >= 5) + 9 * ((channel == "app") ^ (product % 2 == 0)) + rng.normal(0, 8, rows)
    return pd.DataFrame(
        {
            "order_id": [f"o{seed}-{row}" for row in range(rows)],
            "ordered": ordered,
            "shop": np.where(rng.random(rows) < 0.03, None, [f"s{code}" for code in shop]),
            "product": [f"p{code}" for code in product],
            "channel": channel,
            "colour": rng.choice(["red", "green", "blue"], rows),
            "basket": np.where(rng.random(rows) < 0.05, np.nan, basket),
            "currency": "EUR",
            "spend": spend.round(2),
        }
    )


def to_spreadsheet_format(table):
    """As a spreadsheet in Europe might save it, to be written with semicolons."""
    return table.assign(
        ordered=table["ordered"].dt.strftime("%d.%m.%Y"),
        channel=table["channel"].where(table.index % 7 > 0, table["channel"] + " "),
        basket=table["basket"].map(lambda size: "n/a" if np.isnan(size) else f"{size:g}".replace(".", ",")),
        spend=table["spend"].map(lambda spend: f"{spend:.2f} €".replace(".", ",")),
    )


if __name__ == "__main__":
    to_spreadsheet_format(make_orders(2000, seed=1)).to_csv(
        Path(__file__).with_name("export.csv"), index=False, sep=";"
    )
    make_orders(2000, seed=1).to_csv(Path(__file__).with_name("orders.csv"), index=False)
    make_orders(300, seed=2).drop(columns="spend").to_csv(Path(__file__).with_name("new_orders.csv"), index=False)
