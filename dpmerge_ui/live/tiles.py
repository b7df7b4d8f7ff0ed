"""The figures above the plot, and the details one click away."""

import streamlit as st

from dpmerge_core.common.display import show_epsilon
from dpmerge_core.formats.workspace import Settings
from dpmerge_core.merging.evaluation import Evaluation
from dpmerge_core.scoring.scorer import Scorer
from dpmerge_core.workspace.store import Workspace
from dpmerge_ui.live import component, readout
from dpmerge_ui.shell import words


def tiles(space: Workspace, scorer: Scorer, settings: Settings, effort: str) -> None:
    reading = readout.reading(scorer, settings, readout.View.of(space), effort)
    component.mount("tiles", {"stamp": space.read_at, "reading": reading})


def refine(space: Workspace, scorer: Scorer, settings: Settings) -> None:
    """Replaces an estimated score. The sliders work meanwhile, since they need no rerun."""
    reading = readout.reading(scorer, settings, readout.View.of(space), "exact")
    component.mount("exact", {"stamp": space.read_at, "reading": reading})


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
    st.caption(f"All-in: {readout.both(all_in)}. {words.plain(all_in.note)}")
