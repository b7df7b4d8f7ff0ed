"""The figures above the plot, and the details one click away."""

import streamlit as st

from dpmerge_core.evaluation import STEPWISE_CAVEAT, Evaluation, best_single
from dpmerge_core.merge import own_figure
from dpmerge_core.messages import listing, show_epsilon, show_share
from dpmerge_core.models import scores
from dpmerge_core.models.scoring import Scorer
from dpmerge_core.release.plan import is_lottery
from dpmerge_ui import words


def tiles(evaluation: Evaluation, scorer: Scorer, target: float) -> None:
    boxes = st.columns([1.25, 1.25, 1], border=True, gap="xsmall")
    with boxes[0].container(gap=None, key="certified"):
        _certified(evaluation, target)
    with boxes[1].container(gap=None, key="accuracy"):
        _accuracy(evaluation, scorer, target)
    with boxes[2].container(gap=None, key="stepwise"):
        if is_lottery(evaluation):
            _worst_outcome(evaluation)
        else:
            _stepwise(evaluation)


def _footnote(text: str) -> None:
    """Darker than a caption, which fades on a projector."""
    st.markdown(f":small[{text}]")


def _certified(evaluation: Evaluation, target: float) -> None:
    figure = evaluation.certified
    verdict = (
        f":green[✓ within {target:g}]" if figure.within(target) else f":red[✗ over {target:g}]"
    )
    value = (
        "No guarantee" if figure.epsilon is None else f"ε {show_epsilon(figure.epsilon)} {verdict}"
    )
    label = "Certified privacy of the draw" if is_lottery(evaluation) else "Certified privacy"
    st.metric(label, value, help=words.EPSILON_HELP)
    _footnote(f"{words.both(figure)} · at δ = {evaluation.delta:g}")


def _accuracy(evaluation: Evaluation, scorer: Scorer, target: float) -> None:
    score, metric = evaluation.score, scorer.metric
    st.metric(
        f"{metric.title}, expected" if is_lottery(evaluation) else metric.title,
        "n/a" if score is None else metric.show(score.value),
        help=f"{metric.meaning} The gain is over the best single model within the target, with its "
        "95% interval. "
        "Weights that were chosen on this data score a little higher on it than on new data.",
    )
    single = best_single(scorer, target, evaluation.delta)
    if score is None or score.influence is None:
        _footnote(words.plain(evaluation.accuracy_note))
    elif single is None:
        _footnote("No single model is within the target.")
    elif evaluation.merge.chosen(evaluation.portfolio)[0] == (single[0],):
        _footnote("The best single model within the target.")
    else:
        gain = scores.gain(score, single[1])
        _footnote(
            f"{metric.show_gain(gain)} vs {words.plain(single[0].name)} alone "
            f"({metric.show(single[1].value)})"
        )


def _stepwise(evaluation: Evaluation) -> None:
    figure = evaluation.stepwise
    st.markdown(":small[Step-wise estimate]", help=f"{STEPWISE_CAVEAT} Quote the certified ε.")
    if figure.epsilon is None:
        _footnote(f"Not available. {words.plain(figure.note)}")
        return
    st.markdown(f"**ε {show_epsilon(figure.epsilon)}** :gray[· not a guarantee]")
    _footnote(words.both(figure))


def _worst_outcome(evaluation: Evaluation) -> None:
    models, chances = evaluation.merge.chosen(evaluation.portfolio)
    own = [own_figure(model, evaluation.delta).epsilon for model in models]
    at = max(range(len(own)), key=lambda i: float("inf") if own[i] is None else own[i] or 0.0)
    st.markdown(
        ":small[Least private outcome]",
        help="The certified ε describes the draw. The file that you ship is one of the inputs, "
        "with that model's own ε. A step-wise estimate applies only to averaging.",
    )
    st.markdown(f"**ε {show_epsilon(own[at])}** :gray[if {words.plain(models[at].name)} is drawn]")
    _footnote(f"Chance: {show_share(chances[at])}")


def why_no_figure(evaluation: Evaluation, target: float) -> None:
    """Says why the certified figure is missing, and what can still be shipped."""
    if evaluation.certified.finite:
        return
    usable = [
        m.name
        for m in evaluation.portfolio.models
        if own_figure(m, evaluation.delta).within(target)
    ]
    instead = (
        f"You can still ship {listing(usable)} unmerged"
        if usable
        else "No single model is within the target either"
    )
    words.fail([f"{evaluation.certified.note} {instead}."])


def details(evaluation: Evaluation) -> None:
    all_in, baselines = evaluation.all_in, evaluation.baselines
    rows = [
        ("**Certified**: this merge", f"{show_epsilon(evaluation.certified.epsilon)}"),
        (
            "**All-in**: every model here, which also covers choosing among them",
            show_epsilon(all_in.epsilon),
        ),
        ("All the weighted models, by PLD", show_epsilon(baselines["joint_pld"])),
        ("… by RDP", show_epsilon(baselines["joint_rdp"])),
        ("… by basic composition", show_epsilon(baselines["basic"])),
        ("… by advanced composition", show_epsilon(baselines["advanced"])),
    ]
    st.markdown(
        "\n".join(["| What is released | ε |", "|---|--:|", *(f"| {a} | {b} |" for a, b in rows)])
    )
    st.caption(f"All-in: {words.both(all_in)}. {words.plain(all_in.note)}")
