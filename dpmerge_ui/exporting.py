"""The Export page's parts: the summary, the acknowledgements, and the download."""

import shutil
import zipfile
from pathlib import Path

import streamlit as st

from dpmerge_core import api
from dpmerge_core.evaluation import Evaluation
from dpmerge_core.ledger import books
from dpmerge_core.merge import own_figure
from dpmerge_core.messages import show_epsilon, show_share
from dpmerge_core.release.export import Release, export
from dpmerge_core.release.history import is_lottery
from dpmerge_core.release.plan import Plan
from dpmerge_core.workspace.store import OWN
from dpmerge_ui import downloads, readings, state, words
from dpmerge_ui.shown import Shown
from dpmerge_ui.state import Loaded


def ingredients(evaluation: Evaluation, loaded: Loaded, target: float) -> None:
    lottery, metric = is_lottery(evaluation), loaded.scorer.metric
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


def acknowledgements(plan: Plan) -> list[str] | None:
    """The codes, once every box is ticked."""
    asked = [("I accept this:", n) for n in plan.required] + [
        ("I confirm:", n) for n in plan.optional
    ]
    # The text is in the key, so a tick never carries over to other figures.
    ticks = [
        st.checkbox(f"**{lead}** {words.plain(n.message)}", key=f"ack:{n.message}", wrap=True)
        for lead, n in asked
    ]
    return [notice.code for _, notice in asked] if all(ticks) else None


def dataset_choice(now: Shown) -> str | None:
    """Offers the known names, so that a typo opens no fresh budget."""
    found, stated = books.current(), now.loaded.portfolio.dataset
    known = found.find(stated or "")
    if now.space.state.source != OWN or (known and known.budget):
        return None
    names = [
        now.space.state.dataset,
        stated,
        *(n for n in found.names if not n.startswith(books.DEMO)),
    ]
    chosen = st.selectbox(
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
    return chosen


def budget(plan: Plan) -> str | None:
    """The reason for going over the budget: empty if none is needed, None until it is given."""
    if plan.spending is None or not plan.spending.over_budget:
        st.markdown(
            f":material/account_balance: {words.plain(plan.spending.sentence)}"
            if plan.spending
            else ""
        )
        return ""
    words.fail([plan.spending.over_budget])
    return (
        st.text_input(
            "To export all the same, give the reason. The ledger records it.", max_chars=2000
        ).strip()
        or None
    )


def write(
    now: Shown, codes: list[str], dataset: str | None, override: str | None
) -> tuple[Release, Path]:
    folder = now.space.folder / "export"
    shutil.rmtree(folder, ignore_errors=True)
    release = export(
        now.evaluation,
        folder / "bundle",
        target=now.settings.target,
        acknowledge=codes,
        dataset=dataset,
        override=override,
    )
    api.add_report(release, now.case())
    bundle = folder / "dpmerge-export.zip"
    # Not compressed: weights hardly shrink, and a gigabyte of them would take a minute.
    with zipfile.ZipFile(bundle, "w") as zipped:
        for path in sorted(release.folder.rglob("*")):
            zipped.write(path, path.relative_to(release.folder))
    return release, bundle


def result(release: Release, bundle: Path) -> None:
    text = (
        f"Ready. The certificate states ε {show_epsilon(release.certified.epsilon)} "
        f"({readings.both(release.certified)}). It is entry {release.entry} in the ledger."
    )
    if release.drawn:
        text += (
            f" The draw picked **{words.plain(release.drawn)}**, whose own ε is "
            f"{show_epsilon(release.released_model.epsilon)}. Exporting again gives the same model."
        )
    st.success(text, icon=":material/check_circle:")
    downloads.button("Download the export", bundle)
