"""What `dpmerge ledger …` does and prints."""

import json
import sys
import textwrap
from argparse import Namespace

from dpmerge_core.formats.ledger import Entry
from dpmerge_core.ledger import commands, log, planning, store
from dpmerge_core.ledger.dataset import Dataset


def register(args: Namespace) -> int:
    typical = None
    if args.typical_run:
        columns = dict(
            zip(("noise_multiplier", "sample_rate", "steps"), args.typical_run, strict=True)
        )
        typical = planning.run_from("--typical-run", **columns)
    return _entered(
        commands.register(
            store.installation(),
            args.dataset,
            epsilon=args.epsilon,
            delta=args.delta,
            unit=args.unit,
            parts=args.part,
            earlier=args.earlier,
            typical=typical,
            reason=args.reason,
        )
    )


def add_part(args: Namespace) -> int:
    return _entered(commands.add_parts(store.installation(), args.dataset, args.parts))


def add(args: Namespace) -> int:
    keys = (
        "noise_multiplier",
        "sample_rate",
        "steps",
        "sampling",
        "records_per_person",
        "epsilon",
        "delta",
        "rho",
    )
    run = planning.run_from("The outside release", **{key: getattr(args, key) for key in keys})
    return _entered(
        commands.add_outside(
            store.installation(),
            args.dataset,
            run,
            note=args.note,
            parts=args.part,
            per_person=bool(args.records_per_person),
        )
    )


def correct(args: Namespace) -> int:
    return _entered(
        commands.correct(store.installation(), args.entry, reason=args.reason, void=args.withdraw)
    )


def check(args: Namespace) -> int:
    fit = planning.check(
        store.installation().read(),
        args.dataset,
        noise_multiplier=args.noise_multiplier,
        sample_rate=args.sample_rate,
        steps=args.steps,
        sampling=args.sampling or "poisson",
        records_per_person=args.records_per_person,
        parts=args.part,
    )
    print(json.dumps(fit.to_json(), indent=2) if args.json else textwrap.fill(fit.message, 100))
    return 0 if fit.fits else 1


def show(args: Namespace) -> int:
    found = store.installation().read()
    datasets = [
        commands.known(found, name) for name in ([args.dataset] if args.dataset else found.names)
    ]
    if args.json:
        print(json.dumps(log.as_json(datasets), indent=2, allow_nan=False))
    elif args.csv:
        sys.stdout.buffer.write(log.as_csv(datasets))
    else:
        for dataset in datasets:
            _print_standing(dataset)
            for number, time, kind, what, share, _ in log.rows(dataset):
                print(f"  {number:>4}  {time[:10]}  {kind:<10} {share:>6}  {what}")
        if not datasets:
            print(
                "The ledger is empty. Exports are recorded by themselves; `dpmerge ledger "
                "register` sets a budget."
            )
    return 0


def verify(args: Namespace) -> int:
    try:
        entries = store.installation().verify(args.head)
    except store.Broken as error:
        print(f"dpmerge: {error}", file=sys.stderr)
        return 1
    print(f"The chain of {len(entries):,} entries holds.")
    if entries:
        print(f"Keep its last hash elsewhere, and pass it as --head next time: {entries[-1].hash}")
    return 0


def _entered(entry: Entry) -> int:
    print(f"Recorded as entry {entry.number}.")
    _print_standing(commands.known(store.installation().read(), entry.body.dataset))
    return 0


def _print_standing(dataset: Dataset) -> None:
    print(f"\n{dataset.name}")
    for line in log.standing(dataset):
        print(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    "))
