"""The Export page's parts: the summary, the acknowledgements, and the download."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import streamlit as st

from dpmerge_core.common import storage
from dpmerge_core.common.display import show_epsilon, show_share
from dpmerge_core.ledger.dataset import DEMO
from dpmerge_core.merging.certified import own_figure
from dpmerge_core.merging.evaluation import Evaluation
from dpmerge_core.release import folder
from dpmerge_core.release.decision import Obstacles, decide
from dpmerge_core.release.export import Release, export
from dpmerge_core.release.spending import Spending
from dpmerge_core.report import saving
from dpmerge_core.workspace.store import OWN
from dpmerge_ui.live import readout
from dpmerge_ui.shell import downloads, state, words
from dpmerge_ui.shell.proposal import Proposal
from dpmerge_ui.shell.state import Loaded


def ingredients(evaluation: Evaluation, loaded: Loaded, target: float) -> None:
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
        lines.append(
            f"| {words.plain(model.name)} | {show_share(weight)} | "
            f"{show_epsilon(own.epsilon)}{over} | {accuracy} |"
        )
    st.markdown("\n".join(lines))


def acknowledgements(obstacles: Obstacles) -> list[str] | None:
    """The codes, once every box is ticked."""
    asked = [("I accept this:", n) for n in obstacles.required] + [
        ("I confirm:", n) for n in obstacles.optional
    ]
    # The text is in the key, so a tick never carries over to other figures.
    ticks = [
        st.checkbox(f"**{lead}** {words.plain(n.message)}", key=f"ack:{n.message}", wrap=True)
        for lead, n in asked
    ]
    return [notice.code for _, notice in asked] if all(ticks) else None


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


def write(now: Proposal, codes: list[str], override: str | None) -> tuple[Release, Path]:
    out, ledger = now.space.folder / "export", now.space.ledger
    shutil.rmtree(out, ignore_errors=True)
    request = replace(now.decision.request, acknowledged=codes, override=override)
    release = export(now.decision.proposed, out / "bundle", ledger, request)
    after = decide(now.decision.proposed, ledger.read(), request)
    saving.add_to_export(release, replace(now.case(), decision=after))
    bundle = out / "dpmerge-export.zip"
    with (
        folder.failing_as(out, release.entry),
        storage.replacing(bundle) as scratch,
        # Not compressed: weights hardly shrink, and a gigabyte of them would take a minute.
        zipfile.ZipFile(scratch, "w") as zipped,
    ):
        for path in sorted(release.folder.glob("[!.]*/*")):
            zipped.write(path, path.relative_to(release.folder))
    return release, bundle


def result(release: Release, bundle: Path) -> None:
    text = (
        f"Ready. The certificate states ε {show_epsilon(release.certified.epsilon)} "
        f"({readout.both(release.certified)}). It is entry {release.entry} in the ledger."
    )
    if release.drawn:
        text += (
            f" The draw picked **{words.plain(release.drawn)}**, whose own ε is "
            f"{show_epsilon(release.released_model.epsilon)}. Exporting again gives the same model."
        )
    st.success(text, icon=":material/check_circle:")
    downloads.button("Download the export", bundle)
