"""What the image experiments do once their settings are chosen."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import plots
import study
import summary
from setting import Setting


def folders(description: str | None, file: str) -> tuple[Path, Path]:
    """The data file and the output folder, from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=f"the folder that holds {file}")
    parser.add_argument("out", type=Path, help="where the plot and the portfolios go")
    arguments = parser.parse_args()
    return arguments.data / file, arguments.out


def report(settings: Sequence[Setting], out: Path, plot: str) -> None:
    studies = [study.run(setting, out) for setting in settings]
    print(summary.markdown(studies))
    plots.frontiers(studies, out / plot)
