"""The Ledger page's bars, its timeline and its log."""

import json
from datetime import datetime, timedelta
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from dpmerge_core.common.display import show_spent
from dpmerge_core.common.errors import InputError
from dpmerge_core.ledger import answers, log
from dpmerge_core.ledger.dataset import Dataset
from dpmerge_core.ledger.store import Ledger
from dpmerge_ui.shell import downloads, plots, state, words


def questions(dataset: Dataset) -> None:
    for question, answer in (
        ("What may I tell legal?", answers.promise(dataset)),
        ("What can I still release?", answers.room(dataset)),
    ):
        st.subheader(question, anchor=False)
        st.markdown(words.plain(answer))


def spent(dataset: Dataset) -> None:
    for part, account in dataset.accounts.items():
        share, name = account.share(), f"{words.plain(part)}: " if part else ""
        left = f"{max(100 - int(show_spent(min(share, 1))[:-1]), 0)}% left"
        colour = "red" if account.over else "orange" if account.closed else "green"
        st.progress(
            min(share, 1.0),
            f"{name}**{show_spent(min(share, 1) if account.closed else share)} spent**, {left} · "
            f":{colour}[{log.state_of(account)}]",
        )
    words.bullets(log.standing(dataset))


def timeline(dataset: Dataset) -> None:
    entries = [entry for entry in dataset.entries if entry.number in dataset.shares]
    if not entries:
        return
    plot = go.Figure()
    shares = [min(dataset.shares[entry.number], 10) for entry in entries]
    plot.add_scatter(
        x=[entry.body.time for entry in entries],
        y=shares,
        mode="lines+markers",
        name="",
        line={"shape": "hv", "color": plots.COLOURS[0], "width": 3},
        marker_size=9,
        hovertext=[f"Entry {entry.number}" for entry in entries],
    )
    plot.add_hline(1, line={"color": "gray", "dash": "dot"}, annotation_text="The cap")
    first, last = (datetime.fromisoformat(entries[at].body.time) for at in (0, -1))
    margin = max((last - first) / 20, timedelta(minutes=30))
    plots.show(
        plot,
        "Spending over time",
        240,
        xaxis={"range": [first - margin, last + margin], "title": "Time (UTC)"},
        yaxis={"title": "Cap used", "tickformat": ".0%", "range": [0, 1.15 * max(1, *shares)]},
    )


def entries(ledger: Ledger, dataset: Dataset) -> None:
    frame = pd.DataFrame(log.rows(dataset)[::-1], columns=list(log.COLUMNS))
    st.dataframe(
        frame.drop(columns="hash"),
        hide_index=True,
        column_config={"what": st.column_config.TextColumn(width="large")},
    )
    with st.container(horizontal=True):
        makers: dict[str, Any] = {
            "csv": lambda: log.as_csv([dataset]),
            "json": lambda: json.dumps(log.as_json([dataset]), indent=2),
        }
        for suffix, make in makers.items():
            file = state.workspace().folder / f"ledger.{suffix}"
            downloads.text(f"Log as {suffix.upper()}", file, make)
        asked = st.button("Verify the chain", icon=":material/verified:")
    if asked:
        _verify(ledger)


def _verify(ledger: Ledger) -> None:
    try:
        entries = ledger.verify()
    except InputError as error:
        words.fail([str(error)])
    else:
        st.success(
            "The chain holds, over all datasets. Keep its last hash elsewhere, to show later "
            f"that it was not replaced: `{entries[-1].hash}`"
        )
