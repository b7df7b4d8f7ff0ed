"""The figures above the plot, and the details one click away."""

import streamlit as st

from dpmerge_core.evaluation import Evaluation
from dpmerge_core.messages import show_epsilon
from dpmerge_core.models.scoring import Scorer
from dpmerge_core.workspace.store import Settings, Workspace
from dpmerge_ui import readings, words
from dpmerge_ui.live import component


def tiles(space: Workspace, scorer: Scorer, settings: Settings, effort: str) -> None:
    reading = readings.reading(scorer, settings, effort)
    component.mount("tiles", {"stamp": space.read_at, "reading": reading})


def refine(space: Workspace, scorer: Scorer, settings: Settings) -> None:
    """Replaces an estimated score. The sliders work meanwhile, since they need no rerun."""
    reading = readings.reading(scorer, settings, "exact")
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
    st.caption(f"All-in: {readings.both(all_in)}. {words.plain(all_in.note)}")
