"""A raw table with categories, gaps and an id, its pipeline, and models that take its output."""

import numpy as np
import pandas as pd
import skops.io
import torch
from helpers import row, write_table
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS, CATEGORIES = ["tenure", "charges"], ["plan", "region"]


def table(rows=1200):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({
        "customer_id": np.arange(rows) + 1000,
        "tenure": rng.integers(1, 70, rows).astype(float),
        "charges": rng.normal(60, 20, rows).round(2),
        "plan": rng.choice(["Basic", "Plus", "Très cher"], rows),
        "region": rng.choice(["north", "south"], rows),
    })  # fmt: skip
    logit = -1.6 - 0.04 * frame.tenure + 1.2 * (frame.plan == "Basic")
    frame["label"] = np.where(rng.logistic(logit) > 0, "yes", "no")
    frame.loc[::13, "charges"] = frame.loc[::17, "plan"] = np.nan
    return frame


def pipeline():
    return make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), CATEGORIES),
    ).fit(table().drop(columns="label"))


def write(folder, **cells):
    """'loose' fits the table. The other is worse."""
    folder.mkdir(exist_ok=True)
    frame, fitted = table(), pipeline()
    frame.to_csv(folder / "validation.csv", index=False)
    skops.io.dump(fitted, folder / "preprocessing.skops")
    fit = LogisticRegression().fit(fitted.transform(frame), frame.label)
    good = {"weight": torch.tensor(fit.coef_).float(), "bias": torch.tensor(fit.intercept_).float()}
    torch.save(good, folder / "loose.pt")
    torch.save(good | {"weight": good["weight"] + torch.eye(8)[1] / 2}, folder / "strict.pt")
    rows = (row(n, s, file=f"{n}.pt", **cells) for n, s in {"strict": 4, "loose": 1}.items())
    write_table(folder / "runs.csv", list(rows))
    return fit.predict_proba(fitted.transform(frame))
