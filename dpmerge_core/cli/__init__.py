"""The command line. Exit status: 0 done, 1 a check said no, 2 bad input."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from dpmerge_core import progress
from dpmerge_core.messages import InputError, Refused


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        # A Windows pipe has no ε.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    args = _parser().parse_args(_with_negatives(sys.argv[1:] if argv is None else argv))
    # Imported late, so that --help is quick.
    from dpmerge_core.cli import commands

    try:
        with progress.reported_to(_show_progress):
            return getattr(commands, args.command)(args)
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Python would complain once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, Refused) as error:
        print(f"dpmerge: {error}", file=sys.stderr)
        return 1 if isinstance(error, Refused) else 2
    except KeyboardInterrupt:
        return 130


def _show_progress(share: float, text: str) -> None:
    if sys.stderr.isatty():
        # The line is cleared, unflushed, so that whatever prints next finds it empty.
        print(f"{text} {share:.0%}\x1b[K\r", end="", file=sys.stderr, flush=True)
        sys.stdout.write("\x1b[K" if sys.stdout.isatty() else "")


def _with_negatives(argv: Sequence[str]) -> list[str]:
    """argparse takes '-1,2' for a flag. Joined to its option, it gets our own message."""
    joined: list[str] = []
    for word in argv:
        if (
            joined
            and joined[-1] in ("--weights", "--delta", "--epsilon")
            and re.match(r"-[\d.]", word)
        ):
            word = f"{joined.pop()}={word}"
        joined.append(word)
    return joined


def _parser() -> argparse.ArgumentParser:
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

    merge = argparse.ArgumentParser(add_help=False, parents=[code])
    merge.add_argument("portfolio", type=Path, metavar="PORTFOLIO", help=portfolio_help)
    merge.add_argument(
        "--method", required=True, type=str.lower, choices=["rs", "lc"],
        help="rs: pick one model at random; lc: average the weights",
    )  # fmt: skip
    merge.add_argument("--weights", required=True, help="such as 0.5,0.3,0.2, in the table's order")
    merge.add_argument("--delta", type=float, default=1e-5, help="default: 1e-5")
    merge.add_argument(
        "--validation",
        type=Path,
        metavar="FILE",
        help="default: validation.* beside the runs table",
    )
    merge.add_argument("--label", metavar="COLUMN", help="the validation table's label column")
    merge.add_argument(
        "--public-validation", action="store_true", help="the validation data is public"
    )

    merge.add_argument(
        "--metric", choices=["accuracy", "balanced_accuracy", "auc", "rmse"],
        help="default: accuracy, or rmse for regression",
    )  # fmt: skip
    merge.add_argument("--group", metavar="COLUMN", help="also score each subgroup in this column")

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
