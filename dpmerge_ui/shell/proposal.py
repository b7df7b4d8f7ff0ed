"""The merge that the pages after Merge are about."""

from dataclasses import dataclass
from functools import cached_property

import streamlit as st

from dpmerge_core.formats.workspace import Settings
from dpmerge_core.merging.evaluation import Evaluation
from dpmerge_core.release.decision import Decision
from dpmerge_core.report.case import Case
from dpmerge_core.workspace import weights
from dpmerge_core.workspace.store import Workspace
from dpmerge_ui.merge import candidates
from dpmerge_ui.shell import state, words
from dpmerge_ui.shell.state import Loaded


@dataclass(frozen=True)
class Proposal:
    space: Workspace
    loaded: Loaded
    settings: Settings
    decision: Decision

    @property
    def evaluation(self) -> Evaluation:
        return self.decision.evaluation

    @cached_property
    def pinned(self) -> dict[str, Evaluation]:
        return candidates.pinned(self.space, self.loaded, self.settings)

    def case(self) -> Case:
        return Case(self.decision, self.pinned, self.space.audit_of(self.space.state.source))


def current() -> Proposal:
    """Stops the page where there is no merge."""
    # Spinners come and go in a container of their own, so that they move nothing else.
    with st.container(gap=None):
        space = state.workspace()
        loaded = state.load(space)
        words.needs_models(loaded)
    settings = weights.settings_for(space, loaded.scorer)
    merge = weights.merge_from(settings, loaded.portfolio)
    if merge is None:
        st.info("Tick at least one model on the Merge page.")
        st.stop()
    return Proposal(space, loaded, settings, state.decision_on(space, loaded, settings, merge))
