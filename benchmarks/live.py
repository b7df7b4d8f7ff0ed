"""The live accountant and the solver against their targets: python benchmarks/live.py [HARD.csv]

HARD.csv lists noise_multiplier, sample_rate, steps, delta and the right pld and rdp.
"""

import argparse
import sys
from pathlib import Path

import agreement
import dragging
import moves
import solving
from report import Report, scratch_home

PARTS = {"moves": moves, "dragging": dragging, "solving": solving, "agreement": agreement}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hard", nargs="?", type=Path, metavar="HARD.csv")
    parser.add_argument("--only", choices=list(PARTS), action="append")
    args = parser.parse_args()
    report = Report()
    with scratch_home():
        if args.hard:
            agreement.hard_cases(report, args.hard)
        for name in args.only or PARTS:
            PARTS[name].run(report)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
