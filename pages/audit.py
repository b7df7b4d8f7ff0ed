"""Audit: attack the merge, and see how near the attack comes to the figures."""

import streamlit as st

from dpmerge_core.audit import hidden_state
from dpmerge_core.audit.simulation import ADVERSARIES
from dpmerge_core.team.seats import Right
from dpmerge_ui.audit import results
from dpmerge_ui.shell import proposal, words
from dpmerge_ui.team import access

now = proposal.current()
state, evaluation = now.space.state, now.evaluation
simulated, real = st.tabs(["Audit the figures", "Membership test on the real model"])

with simulated:
    left, right = st.columns([1, 3], gap="large")
    with left:
        st.markdown(
            f"{words.plain(evaluation.merge.describe(now.loaded.portfolio))} is simulated many "
            "times, with and without "
            "one planted record, the canary. An attacker who sees only the result guesses "
            "which it was."
        )
        adversary = st.radio(
            "Adversary",
            list(ADVERSARIES),
            format_func=lambda key: ADVERSARIES[key].capitalize(),
            help="The amplifying loss makes each run show whether it passed a threshold, which "
            "averaging cannot hide. It can beat the step-wise estimate.",
        )
        with st.container(horizontal=True):
            every = st.number_input("k", 1, 10**9, 2) if adversary == "every-k" else 1
            seed = st.number_input("Seed", 0, 2**32, 0)
            runs = st.number_input("Runs", 1000, hidden_state.MOST_RUNS, hidden_state.RUNS, 100_000)
        fault = st.checkbox(
            "Plant a fault",
            help="Simulates a quarter of the declared noise, to see whether the audit would "
            "catch it.",
        )
        if st.button("Run the audit", type="primary"):
            found = hidden_state.audit(
                evaluation,
                adversary=adversary,
                every=every,
                runs=runs,
                seed=seed,
                noise_scale=0.25 if fault else 1.0,
            )
            # A planted fault is practice, and never takes the place of the report's evidence.
            st.session_state["practice_audit"] = found if fault else None
            if not fault:
                state.audits[state.source] = found
                now.space.save()
        st.caption(hidden_state.SCOPE)
    with right:
        practice = st.session_state.get("practice_audit") if fault else None
        audit = practice or now.space.audit_of(state.source)
        if audit is None or audit.about != hidden_state.subject(evaluation):
            st.info("This merge has not been audited yet. The result will go into the report.")
        else:
            (st.error if audit.exceeds(evaluation) else st.info)(
                words.plain(audit.verdict(evaluation))
            )
            results.figures(audit, evaluation)
            first, second = st.columns(2)
            with first:
                results.scores(audit)
            with second:
                results.curve(audit, evaluation)
            fate = "is practice, and stays out of" if practice else "goes into"
            st.caption(words.plain(f"{audit.method} This result {fate} the report."))
            if not practice and st.button("Leave it out of the report", type="tertiary"):
                del state.audits[state.source]
                now.space.save()
                st.rerun()

with real:
    if access.may(Right.EDIT):
        results.membership_test(now)
    else:
        st.info("This test runs the model on uploaded rows, so it is for the project's scientists.")
