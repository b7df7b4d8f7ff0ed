"""The Ledger page's parts."""

import json
from collections.abc import Callable
from datetime import date, datetime, timedelta
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from dpmerge_core.ledger import keeping, planning, statement
from dpmerge_core.ledger.books import Dataset
from dpmerge_core.messages import InputError, show_spent
from dpmerge_core.portfolio.units import same_unit
from dpmerge_core.steps import Run
from dpmerge_ui import plots, words

_SAMPLINGS = ("poisson", "shuffle", "full")


def _submitted(label: str, enter: Callable[[], object]) -> None:
    if st.form_submit_button(label, type="primary"):
        try:
            enter()
        except InputError as error:
            words.fail([str(error)])
        else:
            st.rerun()


def spent(dataset: Dataset) -> None:
    for part, account in dataset.accounts.items():
        share, name = account.share(), f"{words.plain(part)}: " if part else ""
        left = f"{max(100 - int(show_spent(min(share, 1))[:-1]), 0)}% left"
        colour = "red" if account.over else "orange" if account.closed else "green"
        st.progress(
            min(share, 1.0),
            f"{name}**{show_spent(min(share, 1) if account.closed else share)} spent**, {left} · "
            f":{colour}[{statement.state_of(account)}]",
        )
    words.bullets(statement.standing(dataset))


def timeline(dataset: Dataset) -> None:
    entries = [entry for entry in dataset.entries if entry.number in dataset.shares]
    if not entries:
        return
    plot = go.Figure()
    shares = [min(dataset.shares[entry.number], 10) for entry in entries]
    plot.add_scatter(
        x=[entry.body["time"] for entry in entries],
        y=shares,
        mode="lines+markers",
        name="",
        line={"shape": "hv", "color": plots.COLOURS[0], "width": 3},
        marker_size=9,
        hovertext=[f"Entry {entry.number}" for entry in entries],
    )
    plot.add_hline(1, line={"color": "gray", "dash": "dot"}, annotation_text="The cap")
    first, last = (datetime.fromisoformat(entries[at].body["time"]) for at in (0, -1))
    margin = max((last - first) / 20, timedelta(minutes=30))
    plots.show(
        plot,
        "Spending over time",
        240,
        xaxis={"range": [first - margin, last + margin], "title": "Time (UTC)"},
        yaxis={"title": "Cap used", "tickformat": ".0%", "range": [0, 1.15 * max(1, *shares)]},
    )


def _run_inputs(key: str, like: Run | None) -> dict[str, Any]:
    phase = like.phases[-1] if like and like.phases else None
    with st.container(horizontal=True):
        return {
            "noise_multiplier": st.number_input(
                "Noise σ",
                0.0,
                None,
                float(phase.noise_multiplier) if phase else None,
                format="%g",
                key=f"{key}:σ",
            ),
            "sample_rate": st.number_input(
                "Sampling rate q",
                0.0,
                1.0,
                float(phase.sample_rate) if phase else None,
                format="%g",
                key=f"{key}:q",
            ),
            "steps": st.number_input(
                "Steps", 1, 10**9, like.length if like and phase else None, key=f"{key}:T"
            ),
            "sampling": st.selectbox(
                "Sampling", _SAMPLINGS, int(bool(like and like.shuffled)), key=f"{key}:sampling"
            ),
        }


def planner(dataset: Dataset, like: Run | None) -> None:
    assert dataset.budget
    st.markdown("**Would a new run fit?**")
    run = _run_inputs(f"plan:{dataset.name}", like)
    if same_unit(dataset.budget.unit, "person"):
        run["records_per_person"] = st.number_input(
            "Records a person (1 if each is clipped as one)", 1, 10_000, like.group if like else 1
        )
    if None in run.values():
        return
    try:
        fit = planning.check(dataset.name, **run)
    except InputError as error:
        words.fail([str(error)])
        return
    today = date.today()
    year, month = divmod(today.year * 12 + today.month - 1 + min(fit.repeats, 1200), 12)
    monthly = (
        f"Releasing such a run each month from now, {fit.repeats:,} fit, and the one in "
        f"{date(year, month + 1, 1):%B %Y} is refused."
    )
    monthly = (
        "Monthly releases of such a run would fit for over a century."
        if fit.repeats >= 1200
        else monthly
    )
    fresh = " A run on a new part alone starts with a whole budget." * bool(dataset.budget.parts)
    (st.success if fit.fits else st.error)(
        words.plain(f"{fit.message} {monthly * fit.fits}{fresh}")
    )


def budget_form(name: str, dataset: Dataset | None, unit: str) -> None:
    old = dataset.budget if dataset else None
    with st.form(f"budget:{name}", border=False):
        with st.container(horizontal=True):
            epsilon = st.number_input(
                "Budget ε", 0.0, None, old.epsilon if old else 3.0, format="%g"
            )
            delta = st.number_input("δ", 0.0, 1.0, old.delta if old else 1e-5, format="%g")
            unit = st.text_input("For one", old.unit if old else unit)
        parts = st.text_input(
            "Disjoint parts, if any",
            placeholder="e.g. 2026-11; 2026-12",
            help="No person may be in two of them. Each has the whole budget.",
        )
        with st.container(horizontal=True):
            earlier = tuple(
                st.number_input(
                    f"Earlier releases' total {letter}",
                    0.0,
                    value=value,
                    format="%g",
                    help="Those known only by an (ε, δ). They are taken off the budget first.",
                )
                for letter, value in zip(
                    "εδ",
                    (old.earlier_epsilon, old.earlier_delta) if old else (0.0, 0.0),
                    strict=True,
                )
            )
        reason = st.text_input("Why it changes") if old else None
        listed = [part for part in parts.split(";") if part.strip()]
        _submitted(
            "Change the budget" if old else "Register the budget",
            lambda: keeping.register(
                name,
                epsilon=epsilon,
                delta=delta,
                unit=unit,
                parts=listed,
                earlier=[(earlier[0], earlier[1])],
                reason=reason,
            ),
        )


def outside_form(dataset: Dataset) -> None:
    with st.form(f"outside:{dataset.name}", border=False):
        note = st.text_input("What was released")
        run = _run_inputs(f"outside:{dataset.name}", None)
        st.caption("Or, if its steps are not known, its guarantee:")
        with st.container(horizontal=True):
            claim = {
                key: st.number_input(key, 0.0, None, None, format="%g")
                for key in ("rho", "epsilon", "delta")
            }
        parts = (
            st.multiselect("Parts (none is all)", dataset.budget.parts)
            if dataset.budget and dataset.budget.parts
            else []
        )
        given: dict[str, Any] = claim if run["noise_multiplier"] is None else run
        if dataset.budget and same_unit(dataset.budget.unit, "person"):
            given["records_per_person"] = st.number_input(
                "Records a person (1 if the figure is for a person)", 1, 10_000, None
            )
        _submitted(
            "Record it",
            lambda: keeping.add_outside(
                dataset.name,
                planning.run_from("The outside release", **given),
                note=note,
                parts=parts,
                per_person=bool(given.get("records_per_person")),
            ),
        )


def correction_form(dataset: Dataset) -> None:
    with st.form(f"correction:{dataset.name}", border=False):
        number = st.selectbox("Entry", [entry.number for entry in reversed(dataset.entries)])
        reason = st.text_input("What is wrong with it")
        void = st.checkbox(
            "Withdraw it", help="Only an outside release or a logged run. The entry itself stays."
        )
        _submitted("Add the correction", lambda: keeping.correct(number, reason=reason, void=void))


def log(dataset: Dataset) -> None:
    frame = pd.DataFrame(statement.log(dataset)[::-1], columns=list(statement.COLUMNS))
    st.dataframe(
        frame.drop(columns="hash"),
        hide_index=True,
        column_config={"what": st.column_config.TextColumn(width="large")},
    )
    with st.container(horizontal=True):
        downloads: dict[str, Any] = {
            "csv": lambda: statement.as_csv([dataset]),
            "json": lambda: json.dumps(statement.as_json([dataset]), indent=2),
        }
        for suffix, make in downloads.items():
            st.download_button(
                f"Log as {suffix.upper()}",
                make,
                f"ledger.{suffix}",
                on_click="ignore",
                icon=":material/download:",
            )
        asked = st.button("Verify the chain", icon=":material/verified:")
    if asked:
        _verify()


def _verify() -> None:
    try:
        entries = keeping.verify()
    except InputError as error:
        words.fail([str(error)])
    else:
        st.success(
            "The chain holds, over all datasets. Keep its last hash elsewhere, to show later "
            f"that it was not replaced: `{entries[-1].hash}`"
        )
