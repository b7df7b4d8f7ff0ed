"""Ledger: what each dataset has spent, and what is left."""

import streamlit as st

from dpmerge_core.evaluation import evaluate
from dpmerge_core.ledger import books
from dpmerge_core.messages import InputError
from dpmerge_core.release import registry
from dpmerge_core.release.spending import spending
from dpmerge_core.workspace import weights
from dpmerge_ui import ledger_views, state, words

with st.container(gap=None):
    space = state.workspace()
    portfolio = state.load(space).portfolio
found = books.current()
own = space.state.ledger_name or portfolio.dataset or books.UNNAMED
own = known.name if (known := found.find(own)) else own
name = st.selectbox(
    "Dataset", list(dict.fromkeys([own, *found.names])), accept_new_options=True, width=480,
    help="Type a new name to give a new dataset a budget.",
)  # fmt: skip
dataset = found.find(name)
left, right = st.columns(2, gap="large")

with left:
    st.subheader("Spent and left", anchor=False)
    if dataset:
        ledger_views.spent(dataset)
        ledger_views.timeline(dataset)
    else:
        st.markdown(
            "Nothing is recorded for this dataset yet. Each export is, with or without a budget."
        )
    st.caption(
        "ε belongs to the dataset: every release from it adds up. The budget is kept by a rule "
        "that holds "
        "even when later runs are planned on earlier results, so spending is a share of a cap, and "
        "not an ε."
    )

with right:
    st.subheader("What comes next", anchor=False)
    settings = weights.settings_for(space, portfolio) if portfolio.models and name == own else None
    merge = settings and weights.merge_from(settings, portfolio)
    chosen = merge.chosen(portfolio)[0] if merge else ()
    if merge and settings and all(model.file for model in chosen):
        try:
            evaluation = evaluate(portfolio, merge, delta=settings.delta)
            with registry.opened() as record:
                plan = spending(evaluation, record, space.state.ledger_name)
            cost = (
                plan.over_budget or plan.sentence
                if evaluation.certified.finite
                else "It has no finite ε."
            )
        except InputError as error:
            cost = str(error)
        st.markdown(f"**The next export**: {words.plain(f'{merge.describe(portfolio)}. {cost}')}")
    if dataset and dataset.budget:
        runs = (model.run for model in chosen if model.run and model.run.phases)
        least_noisy = min(runs, key=lambda run: run.phases[-1].noise_multiplier, default=None)
        ledger_views.planner(dataset, least_noisy)
    with st.expander(
        "Change the budget" if dataset and dataset.budget else "Set a budget",
        expanded=not (dataset and dataset.budget),
    ):
        ledger_views.budget_form(name, dataset, portfolio.protected)
    if dataset:
        with st.expander("Record an outside release"):
            ledger_views.outside_form(dataset)
        with st.expander("Correct an entry"):
            ledger_views.correction_form(dataset)

if dataset:
    st.subheader("The log", anchor=False)
    ledger_views.log(dataset)
