"""What each command does and prints."""

import json
import math
import os
import shlex
import subprocess
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from dpmerge_core import api
from dpmerge_core.accounting.figures import EpsilonBounds
from dpmerge_core.audit import hidden_state, membership
from dpmerge_core.cli import ledger as ledger_commands
from dpmerge_core.cli import plan as plan_command
from dpmerge_core.common.display import listing, quoted, show_epsilon, show_share
from dpmerge_core.common.errors import InputError
from dpmerge_core.demos import recipes as demos
from dpmerge_core.merging.certified import own_figure
from dpmerge_core.merging.evaluation import Evaluation
from dpmerge_core.merging.merge import Merge
from dpmerge_core.portfolio.evidence import WORDS, sentence
from dpmerge_core.portfolio.model import Portfolio
from dpmerge_core.reading import folders
from dpmerge_core.reading.factories import factory_from
from dpmerge_core.reading.validation.examples import Validation, load_validation
from dpmerge_core.release import verify as verifying
from dpmerge_core.report import evidence


def app(args: Namespace) -> int:
    spec = find_spec("dpmerge_ui")
    assert spec and spec.origin
    package = Path(spec.origin).parent
    # The wheel carries the entry point inside the package; a checkout has it alongside.
    script = (
        package / "_app" / "app.py" if (package / "_app").is_dir() else package.parent / "app.py"
    )
    command = [sys.executable, "-P", "-m", "streamlit", "run", str(script)]
    if args.port is not None:
        if not 0 < args.port < 2**16:
            raise InputError(f"--port is {args.port}. Give a number from 1 to 65535.")
        command += ["--server.port", str(args.port)]
    if args.portfolio:
        if args.portfolio.suffix.lower() != ".dpmerge" or not args.portfolio.is_file():
            folders.discover(args.portfolio)
        os.environ["DPMERGE_PORTFOLIO"] = str(args.portfolio.resolve())
    os.environ["DPMERGE_MODELS"] = json.dumps([factory_from(name).name for name in args.model])
    if os.name == "posix":
        # Becoming the server means that whatever stops us stops it.
        os.execv(sys.executable, command)
    return subprocess.call(command)


def demo(args: Namespace) -> int:
    demos.write_demo(args.portfolio, args.folder)
    folder = shlex.quote(str(args.folder))
    print(f"Wrote Opacus checkpoints, runs.csv and validation.csv to {folder}. Try:")
    print(f"  dpmerge solve {folder} --epsilon {demos.DEMOS[args.portfolio].target:g}")
    return 0


def account(args: Namespace) -> int:
    portfolio, merge, validation = _inputs(args)
    evaluation = api.account(portfolio, merge, delta=args.delta, validation=validation)
    if args.json:
        print(json.dumps(evaluation.to_json(), indent=2, allow_nan=False))
    else:
        _print_evaluation(evaluation)
    return 0


def solve(args: Namespace) -> int:
    portfolio, validation = _data(args)
    solution = api.solve(
        portfolio, epsilon=args.epsilon, accuracy=args.accuracy, hit_rate=args.hit_rate,
        false_alarms=args.false_alarms, method=args.method, basis=args.basis, delta=args.delta,
        validation=validation,
    )  # fmt: skip
    if solution.evaluation is None:
        raise InputError(f"{args.portfolio}: {solution.message}")
    if args.json:
        print(json.dumps(solution.to_json(), indent=2, allow_nan=False))
    else:
        merge = solution.evaluation.merge
        print(textwrap.fill(solution.message, 100))
        print(f"\n  --method {merge.method} --weights {','.join(map(repr, merge.weights))}\n")
        _print_evaluation(solution.evaluation)
    if not solution.reachable:
        print("dpmerge: the goal cannot be reached. The nearest merge is shown.", file=sys.stderr)
    return 0 if solution.reachable else 1


def export(args: Namespace) -> int:
    portfolio, merge, validation = _inputs(args)
    release = api.export(
        portfolio, merge, args.out, epsilon=args.epsilon, delta=args.delta,
        validation=validation, acknowledge=args.acknowledge,
        dataset=args.dataset, override=args.override, report=not args.no_report,
    )  # fmt: skip
    print(f"Certified {_figure(release.certified)} at δ = {args.delta:g}")
    print(textwrap.fill(sentence(release.evidence), 100))
    if release.drawn:
        print(
            f"The draw picked {release.drawn}. Taken alone, it has "
            f"{_figure(release.released_model)}"
        )
    print(f"It is entry {release.entry} in the ledger, under {quoted(release.dataset)}.")
    print(f"Ship {args.out / 'public'}. Keep {args.out / 'internal'} to yourselves.")
    _print_list("Warnings", (warning.message for warning in release.warnings))
    models = portfolio.with_ancestors(list(merge.chosen(portfolio)[0]))
    if assumed := [model.name for model in models if model.sampling_assumed]:
        _print_list(
            "Assumed", [f"{listing(assumed)} used Poisson sampling. If not, this ε is too small."]
        )
    return 0


def report(args: Namespace) -> int:
    portfolio, merge, validation = _inputs(args)
    api.report(
        portfolio, merge, args.out, epsilon=args.epsilon, delta=args.delta, validation=validation,
        assessment=args.assessment, dataset=args.dataset,
        audit=api.audit(portfolio, merge, delta=args.delta) if args.audit else None,
    )  # fmt: skip
    print(f"Wrote {args.out}. It describes models that you may not release, so keep it internal.")
    return 0


def audit(args: Namespace) -> int:
    portfolio, merge, validation = _inputs(args)
    if bool(args.members) != bool(args.non_members):
        raise InputError("--members and --non-members go together. Give both.")
    evaluation = api.account(portfolio, merge, delta=args.delta, validation=validation)
    options = {
        key: getattr(args, key) for key in ("adversary", "every", "runs", "seed", "noise_scale")
    }
    found, tested = hidden_state.audit(evaluation, **options), None
    if args.members:
        samples = (
            load_validation(path, label=args.label) for path in (args.members, args.non_members)
        )
        tested = membership.attack(evaluation, *samples)
    if args.json:
        audited = found.to_json() | {
            "exceeds": found.exceeds(evaluation),
            "message": found.verdict(evaluation),
        }
        more = {"audited": audited, "membership": tested and tested.to_json()}
        print(json.dumps(evaluation.to_json() | more, indent=2, allow_nan=False))
    else:
        print(textwrap.fill(found.verdict(evaluation), 100), end="\n\n")
        for name, value in evidence.rows(found, evaluation):
            print(f"  {value:>7}  {name}")
        _print_list("What was tested", [found.method, hidden_state.SCOPE])
        _print_list("The membership test", [tested.verdict, membership.CAUTION] if tested else [])
    return int(found.exceeds(evaluation) or bool(tested and tested.exceeds))


def plan(args: Namespace) -> int:
    return plan_command.run(args)


def ledger(args: Namespace) -> int:
    return getattr(ledger_commands, args.action.replace("-", "_"))(args)


def verify(args: Namespace) -> int:
    result = verifying.verify(args.folder)
    if not result.ok:
        print("\n".join(f"dpmerge: not verified: {p}" for p in result.problems), file=sys.stderr)
        return 1
    print(f"Verified: certified {_figure(result.certified)} at δ = {result.delta:g}")
    print(textwrap.fill(sentence(result.evidence), 100))
    print(f"The hash matches for {listing(result.checked)}.")
    return 0


def _inputs(args: Namespace) -> tuple[Portfolio, Merge, Validation | None]:
    try:
        weights = [float(weight) for weight in args.weights.split(",")]
    except ValueError:
        raise InputError(
            f"--weights is {quoted(args.weights)}. Give numbers between commas, such "
            "as 0.5,0.3,0.2."
        ) from None
    merge = Merge(args.method, weights)
    portfolio, validation = _data(args)
    return portfolio, merge, validation


def _data(args: Namespace) -> tuple[Portfolio, Validation | None]:
    portfolio = api.load_portfolio(args.portfolio, model=args.model)
    path = args.validation or _validation_beside(portfolio)
    options = {"label": args.label, "metric": args.metric, "group": args.group}
    validation = load_validation(path, public=args.public_validation, **options) if path else None
    return portfolio, validation


def _figure(figure: EpsilonBounds) -> str:
    if figure.epsilon is None:
        return f"not available. {figure.note}"
    both = f"PLD {show_epsilon(figure.pld)}, RDP {show_epsilon(figure.rdp)}"
    return f"ε {show_epsilon(figure.epsilon)} ({both}) {figure.note}".strip()


def _print_evaluation(evaluation: Evaluation) -> None:
    merge, delta = evaluation.merge, evaluation.delta
    method = "Average the weights (LC)" if merge.method == "lc" else "Pick one at random (RS)"
    print(f"{method}, at δ = {delta:g}\n")
    portfolio = evaluation.portfolio
    shares, lines = dict(zip(portfolio.models, merge.weights, strict=True)), []
    used = portfolio.by_series(merge.chosen(portfolio)[0])
    for row in portfolio.series:
        models = used.get(row, [row.models[-1]])
        # Checkpoints that are averaged cost what the latest does. Each that may be drawn counts.
        for part in [models] if merge.method == "lc" else [[model] for model in models]:
            name = part[-1].name
            if row.is_run:
                name = f"{row.name}, {f'{len(part)} checkpoints up to ' * (len(part) > 1)}{name}"
            lines.append((name, min(math.fsum(shares[model] for model in part), 1), part[-1]))
    width = max(len(name) for name, *_ in lines)
    for name, share, model in lines:
        print(f"  {name:<{width}}  {show_share(share):>7}  {_figure(own_figure(model, delta))}")
    print(f"\nCertified  {_figure(evaluation.certified)}, for one {evaluation.portfolio.protected}")
    print(f"Evidence   {WORDS[evaluation.evidence][0]}")
    if per_record := evaluation.per_record:
        print(f"Per record {_figure(per_record)}")
    if merge.method == "lc":
        caveat = "" if evaluation.stepwise.epsilon is None else "  [an estimate, not a guarantee]"
        print(f"Step-wise  {_figure(evaluation.stepwise)}{caveat}")
    metric, score = evaluation.scorer.metric, evaluation.score
    shown = "not available." if score is None else metric.show(score.value)
    if score and score.influence is not None:
        shown += f" (95% interval {metric.show_interval(score)})"
    print(f"{metric.title:<10} {shown} {evaluation.accuracy_note}".strip())
    print(f"All-in     {_figure(evaluation.all_in)}")
    baselines = evaluation.baselines
    print(
        "Baselines  "
        + ", ".join(f"{k} composition {show_epsilon(baselines[k])}" for k in ("basic", "advanced"))
    )
    _print_list(
        "By subgroup",
        (
            f"{p.name}: {p.metric.show(p.score.value)} ({p.metric.show_interval(p.score)}; "
            f"{p.rows:,} rows)"
            for p in evaluation.breakdown("group")
        ),
    )
    _print_list("Warnings", (warning.message for warning in evaluation.warnings))
    _print_list("Assumed", evaluation.assumptions)


def _print_list(title: str, items: Iterable[str]) -> None:
    if lines := [
        textwrap.fill(i, 100, initial_indent="  - ", subsequent_indent="    ") for i in items
    ]:
        print(f"\n{title}", *lines, sep="\n")


def _validation_beside(portfolio: Portfolio) -> Path | None:
    if portfolio.folder is None or not any(model.file for model in portfolio.models):
        return None
    return folders.validation_in(portfolio.folder)
