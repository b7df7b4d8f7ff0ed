"""The commands and their options."""

import argparse
from importlib.metadata import version
from pathlib import Path
from typing import Any


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dpmerge", description="Merge differentially private models to meet a new epsilon."
    )
    parser.add_argument("--version", action="version", version=version("dpmerge"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    portfolio_help = "a runs table, a folder or a zip"

    code = argparse.ArgumentParser(add_help=False)
    code.add_argument(
        "--model", action="append", default=[], metavar="MODULE:FUNCTION",
        help="your own function that returns the nn.Module; repeat it for several",
    )  # fmt: skip

    data = argparse.ArgumentParser(add_help=False, parents=[code])
    data.add_argument("portfolio", type=Path, metavar="PORTFOLIO", help=portfolio_help)
    data.add_argument("--delta", type=float, default=1e-5, help="default: 1e-5")
    data.add_argument(
        "--validation",
        type=Path,
        metavar="FILE",
        help="default: validation.* beside the runs table",
    )
    data.add_argument("--label", metavar="COLUMN", help="the validation table's label column")
    data.add_argument(
        "--public-validation", action="store_true", help="the validation data is public"
    )
    data.add_argument(
        "--metric", choices=["accuracy", "balanced_accuracy", "auc", "rmse"],
        help="default: accuracy, or rmse for regression",
    )  # fmt: skip
    data.add_argument("--group", metavar="COLUMN", help="also score each subgroup in this column")

    method: dict[str, Any] = {"type": str.lower, "choices": ["rs", "lc"]}
    method["help"] = "rs: pick one model at random; lc: average the weights"
    merge = argparse.ArgumentParser(add_help=False, parents=[data])
    merge.add_argument("--method", required=True, **method)
    merge.add_argument("--weights", required=True, help="such as 0.5,0.3,0.2, in the table's order")

    app = commands.add_parser("app", parents=[code], help="open the dashboard")
    app.add_argument(
        "portfolio",
        nargs="?",
        type=Path,
        metavar="PORTFOLIO",
        help="a runs table, a folder, a zip or a saved workspace",
    )
    app.add_argument("--port", type=int, help="default: 8501")

    demo = commands.add_parser("demo", help="write the demo's files, as templates for your own")
    demo.add_argument("folder", type=Path, metavar="DIR")
    demo.add_argument("--portfolio", choices=["repeated", "ladder"], default="repeated")

    account = commands.add_parser(
        "account", parents=[merge], help="print a merge's epsilon and accuracy"
    )
    account.add_argument("--json", action="store_true", help="print JSON")

    solve = commands.add_parser("solve", parents=[data], help="find the best merge for a goal")
    goal = solve.add_mutually_exclusive_group(required=True)
    goal.add_argument("--epsilon", type=float, help="the most accurate merge within this epsilon")
    goal.add_argument("--accuracy", type=float, help="the least epsilon that reaches this score")
    goal.add_argument(
        "--hit-rate", type=float, help="the most accurate merge that no attack beats this on"
    )
    solve.add_argument(
        "--false-alarms", type=float, default=0.01, help="for --hit-rate; default: 0.01"
    )
    solve.add_argument("--method", **method)
    solve.add_argument("--basis", choices=["certified", "stepwise"], default="certified")
    solve.add_argument("--json", action="store_true", help="print JSON")

    export = commands.add_parser(
        "export", parents=[merge], help="write the merged model and its certificate"
    )
    export.add_argument("--out", required=True, type=Path, metavar="DIR")
    export.add_argument("--epsilon", type=float, help="the target: refuse a merge that misses it")
    export.add_argument(
        "--acknowledge", action="append", default=[],
        choices=["stepwise-only", "over-target-draw", "poisson-sampling"],
        help="accept a caveat; it is written to the record",
    )  # fmt: skip

    verify = commands.add_parser(
        "verify", help="recompute an export's epsilon and check its hashes"
    )
    verify.add_argument("folder", type=Path, metavar="DIR")
    return parser
