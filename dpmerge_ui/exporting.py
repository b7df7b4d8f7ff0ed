"""The Export page's parts: the summary, the acknowledgements, and the download."""

import shutil
from pathlib import Path

import streamlit as st

from dpmerge_core.evaluation import Evaluation
from dpmerge_core.merge import own_figure
from dpmerge_core.messages import show_epsilon, show_share
from dpmerge_core.release.export import Release, export
from dpmerge_core.release.plan import Plan, is_lottery
from dpmerge_core.workspace.store import Workspace
from dpmerge_ui import readings, words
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
        st.checkbox(f"**{lead}** {words.plain(n.message)}", key=f"ack:{n.message}")
        for lead, n in asked
    ]
    return [notice.code for _, notice in asked] if all(ticks) else None


def write(
    space: Workspace, evaluation: Evaluation, target: float, codes: list[str]
) -> tuple[Release, Path]:
    folder = space.folder / "export"
    shutil.rmtree(folder, ignore_errors=True)
    release = export(
        evaluation,
        folder / "bundle",
        target=target,
        acknowledge=codes,
    )
    return release, Path(shutil.make_archive(str(folder / "dpmerge-export"), "zip", release.folder))


def result(release: Release, bundle: Path) -> None:
    text = (
        f"Ready. The certificate states ε {show_epsilon(release.certified.epsilon)} "
        f"({readings.both(release.certified)})."
    )
    if release.drawn:
        text += (
            f" The draw picked **{words.plain(release.drawn)}**, whose own ε is "
            f"{show_epsilon(release.released_model.epsilon)}. Exporting again gives the same model."
        )
    st.success(text, icon=":material/check_circle:")
    st.download_button(
        "Download the export", bundle.read_bytes, bundle.name, "application/zip",
        type="primary", icon=":material/download:", on_click="ignore",
    )  # fmt: skip
