"""The Export page's parts: the summary, the acknowledgements, and the download."""

import shutil
import time
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import streamlit as st

from dpmerge_core.common.display import show_epsilon, show_share
from dpmerge_core.common.errors import InputError
from dpmerge_core.formats.assessment import Assessment
from dpmerge_core.ledger.dataset import DEMO
from dpmerge_core.merging.certified import own_figure
from dpmerge_core.release import draws
from dpmerge_core.release.decision import Decision, Obstacles, decide
from dpmerge_core.release.export import Release, export
from dpmerge_core.release.spending import Spending
from dpmerge_core.report import saving
from dpmerge_core.report.case import Case
from dpmerge_core.workspace import pins, weights
from dpmerge_core.workspace.store import OWN, Workspace
from dpmerge_ui.live import readout
from dpmerge_ui.merge import candidates
from dpmerge_ui.shell import downloads, state, words
from dpmerge_ui.shell.proposal import Proposal
from dpmerge_ui.shell.state import Loaded

_KEPT = 3  # exports on disk


def ingredients(decision: Decision, loaded: Loaded, target: float) -> None:
    evaluation, drawn = decision.evaluation, decision.draw.drawn
    lottery, metric = evaluation.is_lottery, loaded.scorer.metric
    lines = [
        f"| {'Outcome | Chance' if lottery else 'Model | Weight'} | Its own ε | {metric.title} |",
        "|---|--:|--:|--:|",
    ]
    singles = loaded.scorer.singles()
    for model, weight in zip(*evaluation.merge.chosen(evaluation.portfolio), strict=True):
        own = own_figure(model, evaluation.delta)
        over = " :red[(over the target)]" if lottery and not own.within(target) else ""
        accuracy = metric.show(singles[model].value) if model in singles else "n/a"
        share = show_share(weight)
        if drawn:
            share = "**drawn**" if model in drawn.models else "not drawn"
        name = words.plain(model.name)
        lines.append(f"| {name} | {share} | {show_epsilon(own.epsilon)}{over} | {accuracy} |")
    st.markdown("\n".join(lines))
    if (threshold := evaluation.threshold) and (threshold.chosen or threshold.value != 0.5):
        st.markdown(f":material/call_split: {words.plain(threshold.sentence)}")


def acknowledgements(obstacles: Obstacles) -> list[str] | None:
    """The codes, once every box is ticked."""
    asked = [("I accept this:", n) for n in obstacles.required] + [
        ("I confirm:", n) for n in obstacles.optional
    ]
    # The text is in the key, so a tick never carries over to other figures.
    ticks = [
        st.checkbox(
            f"**{lead}** {words.plain(words.in_words(n.message))}",
            key=f"ack:{n.message}",
            wrap=True,
        )
        for lead, n in asked
    ]
    chosen = [
        one.code
        for one in obstacles.choices
        if st.checkbox(
            f"**Optional:** {words.plain(one.message)}", key=f"ack:{one.message}", wrap=True
        )
    ]
    return [*(notice.code for _, notice in asked), *chosen] if all(ticks) else None


def dataset_choice(now: Proposal) -> None:
    """Offers the known names, so that a typo opens no fresh budget."""
    found, stated = now.decision.ledger, now.loaded.portfolio.dataset
    known = found.find(stated or "")
    if now.space.state.source != OWN or (known and known.budget):
        return
    names = [
        now.space.state.dataset,
        stated,
        *(n for n in found.names if not n.startswith(DEMO)),
    ]
    st.selectbox(
        "Dataset, for the ledger",
        list(dict.fromkeys(filter(None, names))),
        index=None,
        accept_new_options=True,
        placeholder="Choose one, or type a new name",
        width=480,
        **state.bound(
            "dataset",
            now.space.state.dataset or stated,
            lambda s, new: setattr(s.state, "dataset", new),
        ),
    )


def budget(spending: Spending) -> str | None:
    """The reason for going over the budget: empty if none is needed, None until it is given."""
    if not spending.over_budget:
        st.markdown(f":material/account_balance: {words.plain(spending.sentence)}")
        return ""
    words.fail([spending.over_budget])
    label = "To export all the same, give the reason. The ledger records it."
    return st.text_input(label, max_chars=2000).strip() or None


def write(now: Proposal, codes: list[str], override: str | None) -> Release:
    """Each export has a folder of its own, since another tab may be offering the last one."""
    space, exports = now.space, now.space.folder / "exports"
    for old in sorted(exports.glob("*"))[: 1 - _KEPT]:
        shutil.rmtree(old, ignore_errors=True)
    request = replace(now.decision.request, acknowledged=codes, override=override)
    release = export(now.decision.proposed, exports / str(time.time_ns()), space.ledger, request)
    if release.drawn:
        settings = space.state.settings.setdefault(space.state.source, now.settings)
        name = f"The draw that picked {release.drawn}"
        pins.add(settings, now.loaded.portfolio, name=name, most=4 * pins.MOST)
        space.save()
    return release


def _bundle(now: Proposal, release: Release, out: Path) -> None:
    """The report is written at the download, so that it has the latest answers."""
    if not release.folder.exists():
        raise InputError("Later exports have taken its place. Export it again, which is free.")
    latest = Workspace(now.space.folder.name)
    source, ledger = now.space.state.source, now.space.ledger.read()
    after = decide(now.decision.proposed, ledger, now.decision.request)
    assessment = latest.state.assessments.get(source, Assessment())
    saving.add_to_export(release, Case(after, assessment, now.pinned, latest.audit_of(source)))
    # Not compressed: weights hardly shrink, and a gigabyte of them would take a minute.
    with zipfile.ZipFile(out, "w") as zipped:
        for path in sorted(release.folder.glob("[!.]*/*")):
            zipped.write(path, path.relative_to(release.folder))


def result(now: Proposal, release: Release) -> None:
    how = f" ({readout.both(release.certified)})" * (not words.presenting())
    alone = " for this merge alone" * now.decision.request.all_in
    text = (
        f"Ready. The certificate states ε {show_epsilon(release.certified.epsilon)}{how}{alone}. "
        f"It is entry {release.entry} in the ledger."
    )
    if release.drawn:
        text += (
            f" The draw picked **{words.plain(release.drawn)}**, whose own ε is "
            f"{show_epsilon(release.released_model.epsilon)}. Exporting again gives the same model."
        )
    st.success(text, icon=":material/check_circle:")
    file = now.space.folder / "dpmerge-export.zip"
    downloads.button("Download the export", file, partial(_bundle, now, release))


def earlier_draws(now: Proposal) -> None:
    """Offers the merges that were drawn, in place of one that would be a second draw."""
    if not now.decision.draw.repeated or now.decision.draw.drawn:
        return
    for name, merge in pins.merges(now.settings, now.loaded.portfolio).items():
        if draws.standing(now.loaded.portfolio, merge, now.decision.ledger).drawn:
            arguments = (now.settings, weights.load, merge, now.loaded.portfolio)
            label = f"Go back to: {words.plain(name)}"
            st.button(label, icon=":material/undo:", on_click=candidates.edit, args=arguments)
