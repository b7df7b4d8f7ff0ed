"""Studies as Markdown tables. Accuracies are in percent, and differences in points."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from curves import BASES
from study import Study

Row = list[str]


def table(header: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" + "|--:" * (len(header) - 1) + "|")
    return "\n".join(lines)


def spread(values: Iterable[float], scale: float = 100, form: str = ".2f") -> str:
    """The mean, and the standard deviation over seeds where there are several."""
    found = scale * np.array(list(values))
    mean = format(found.mean(), form).replace("-", "−")
    return f"{mean} ± {found.std(ddof=1):{form.lstrip('+')}}" if len(found) > 1 else mean


def _gain(values: Iterable[float]) -> str:
    return spread(values, form="+.2f")


def _rounded_up(epsilon: float) -> str:
    return f"{np.ceil(100 * epsilon) / 100:.2f}"


def _wins(gains: Sequence[float]) -> str:
    return f"{sum(gain > 1e-9 for gain in gains)} of {len(gains)}"


def _inputs(study: Study) -> Iterator[Row]:
    for at, epsilon in enumerate(study.inputs):
        recipe = study.recipes[epsilon]
        yield [
            study.title, *(f"{v:g}" for v in (epsilon, recipe.sigma, recipe.learning_rate)),
            spread(trial.inputs[at] for trial in study.trials),
            _gain(trial.averaging_gains[at] for trial in study.trials),
        ]  # fmt: skip
    if runs := [trial.overshoot for trial in study.trials if trial.overshoot]:
        recipe = runs[0].recipe
        yield [
            study.title, f"{study.inputs[0]:g}", f"{recipe.sigma:g}",
            f"{recipe.learning_rate:g} (4 × tuned)", spread(run.last for run in runs),
            _gain(run.averaging_gain for run in runs),
        ]  # fmt: skip


def _retraining(study: Study) -> Iterator[Row]:
    trials = study.trials
    for target in study.targets:
        yield [
            study.title,
            f"{target:g}",
            spread(t.retrained[target] for t in trials),
            _gain(t.best_input[target] - t.retrained[target] for t in trials),
            *(_gain(t.merged[b, target] - t.retrained[target] for t in trials) for b in BASES),
            _rounded_up(max(t.stepwise_costs[target] for t in trials)),
        ]


def _beating(study: Study) -> Iterator[Row]:
    gains = [trial.unlimited - max(trial.inputs) for trial in study.trials]
    equal = _gain(trial.equal - max(trial.inputs) for trial in study.trials)
    yield [study.title, _gain(gains), _wins(gains), equal]


def _repeating(study: Study) -> Iterator[Row]:
    if trials := [trial for trial in study.trials if trial.repeats]:
        gains = [trial.repeats.average - trial.repeats.best_input for trial in trials]
        yield [
            study.title, f"{study.inputs[0]:g}", _rounded_up(trials[0].repeats.epsilon),
            _gain(gains), _wins(gains),
            _gain(trial.repeats.average - trial.inputs[1] for trial in trials),
        ]  # fmt: skip


def _accounting(study: Study) -> Iterator[Row]:
    # ε does not depend on the seed.
    ratios = study.trials[0].pld_over_rdp
    warnings = sorted(set().union(*(trial.warnings for trial in study.trials)))
    yield [
        study.title,
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        *(f"{study.misses[basis]:.2%}" for basis in BASES),
        ", ".join(warnings) or "None",
    ]


def markdown(studies: Sequence[Study]) -> str:
    labels = [basis.label for basis in BASES]
    parts = {
        _inputs: ["ε", "σ", "Learning rate", "Accuracy", "Gain from averaging checkpoints"],
        _retraining: ["Target ε", "Retrained", "Best input", *labels, "Its certified ε"],
        _beating: ["Solver's LC less the best input", "Wins", "Equal weights less the best input"],
        _repeating: [
            "Each run's ε",
            "The average's ε",
            "Less the best run",
            "Wins",
            "Less the middle input",
        ],
        _accounting: ["PLD ÷ RDP", *(f"Unspent: {label}" for label in labels), "Warnings"],
    }
    return "\n\n".join(
        table(["Setting", *header], (row for study in studies for row in rows(study)))
        for rows, header in parts.items()
    )
