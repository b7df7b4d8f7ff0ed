"""The merge that the pages after Merge are about."""

from dataclasses import dataclass

import streamlit as st

from dpmerge_core import api
from dpmerge_core.evaluation import Evaluation
from dpmerge_core.report.case import Case
from dpmerge_core.workspace import weights
from dpmerge_core.workspace.store import Settings, Workspace
from dpmerge_ui import candidates, state, words
from dpmerge_ui.state import Loaded


@dataclass(frozen=True)
class Shown:
    space: Workspace
    loaded: Loaded
    settings: Settings
    evaluation: Evaluation

    def case(self) -> Case:
        state = self.space.state
        audit = state.audits.get(state.source)
        return Case(
            self.evaluation,
            self.settings.target,
            state.assessment,
            candidates.pinned(self.loaded, self.settings),
            state.ledger_name,
            audit,
        )


def current() -> Shown:
    """Stops the page where there is no merge."""
    # Spinners come and go in a container of their own, so that they move nothing else.
    with st.container(gap=None):
        space = state.workspace()
        loaded = state.load(space)
        words.needs_models(loaded)
    settings = weights.settings_for(space, loaded.portfolio)
    merge = weights.merge_from(settings, loaded.portfolio)
    if merge is None:
        st.info("Tick at least one model on the Merge page.")
        st.stop()
    evaluation = api.account(
        loaded.portfolio, merge, delta=settings.delta, validation=loaded.validation
    )
    return Shown(space, loaded, settings, evaluation)
