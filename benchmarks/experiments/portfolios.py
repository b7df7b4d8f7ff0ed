"""Writes models in the form that dpmerge opens, and asks it how much noise a target needs."""

import csv
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from dpsgd import Weights
from safetensors.torch import save_file

import dpmerge

Columns = dict[str, object]


def write(folder: Path, models: Mapping[str, tuple[Weights, Columns]]) -> dpmerge.Portfolio:
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, (weights, columns) in models.items():
        save_file(weights, folder / f"{name}.safetensors")
        rows.append({"name": name, "file": f"{name}.safetensors", **columns})
    with (folder / "runs.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    return dpmerge.load_portfolio(folder)


@cache
def noise_for(epsilon: float, sample_rate: float, steps: int) -> float:
    """The least σ, to three digits, whose certified ε is within `epsilon`."""
    with tempfile.TemporaryDirectory() as folder:
        table = f"name,sigma,q,steps,accuracy\nany,1,{sample_rate!r},{steps},0.5\n"
        Path(folder, "runs.csv").write_text(table)
        answer = dpmerge.solve(dpmerge.load_portfolio(folder), epsilon=epsilon).to_json()
    return answer["new_run"]["noise_multiplier"]
