"""The Plan page's inputs. The address holds them, for a link, and so does the workspace."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import streamlit as st

from dpmerge_core.common.display import quoted
from dpmerge_ui.shell import state, words


class _Input(NamedTuple):
    label: str
    default: float | None
    step: float  # an int where only whole numbers make sense
    help: str


# By query parameter.
_INPUTS = {
    "low": _Input("Strictest ε", 0.25, 0.05, "A smaller ε protects people more."),
    "high": _Input("Loosest ε", 5.0, 0.5, "Training stops when it reaches this ε."),
    "sample_rate": _Input(
        "Sampling rate", 0.0625, 0.01, "The share of the records in a batch: batch size ÷ records."
    ),
    "steps": _Input("Steps", 500, 50, "The batches in the whole run, over all epochs."),
    "learning_rate": _Input(
        "Learning rate", 0.36, 0.01,
        "The constant rate that suits an ordinary run with these batches and steps.",
    ),
    "tuned_at": _Input("Tuned at ε", 1.0, 0.25, "The ε of the run that this learning rate suits."),
    "delta": _Input("δ", 1e-5, 1e-6, "Keep it well below 1 ÷ records."),
    "checkpoints": _Input(
        "Checkpoints", None, 1,
        "The most to save. Left empty, neighbours differ by at most 5% in ε.",
    ),
    "records_per_person": _Input(
        "Records a person", None, 1, "The most that one can have. 1 if each is clipped as one."
    ),
}  # fmt: skip
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam"}  # as torch.optim names them
_ARGUMENT = re.compile(r"^(?:steps|checkpoints)\b|\b(?:delta|\w+_(?:rate|at|person))\b")


@dataclass(frozen=True)
class Wanted:
    """The arguments of `dpmerge.plan`."""

    epsilon: tuple[float, float]
    delta: float
    sample_rate: float
    steps: int
    learning_rate: float
    tuned_at: float
    checkpoints: int | None
    optimizer: str


def _typed() -> dict[str, str]:
    """This tab's own copy, so that another tab does not change the plan on show."""
    return st.session_state.setdefault("plan:typed", dict(state.workspace().state.plan))


def remember(name: str, text: str) -> None:
    _typed()[name] = st.query_params[name] = text
    with state.editing() as space:
        space.state.plan = dict(_typed())


def remembered(name: str) -> str | None:
    """From the address, or else from the last visit, since a page switch clears the address."""
    linked, kept = st.query_params.get(name), _typed().get(name)
    if linked is None and kept is not None:
        st.query_params[name] = kept
    elif linked is not None and linked != kept:
        remember(name, linked)
    return _typed().get(name)


def bound(name: str, value: object) -> dict[str, Any]:
    """Arguments that tie a widget to its query parameter."""
    key = f"plan:{name}"
    if key not in st.session_state or st.session_state[key] != value:
        st.session_state[key] = value

    def changed() -> None:
        new = st.session_state[key]
        if isinstance(new, float):
            new = f"{new:.12g}"
        remember(name, "\n".join(new) if isinstance(new, list) else "" if new is None else str(new))

    return {"key": key, "on_change": changed}


def number(name: str) -> Any:
    label, value, step, help = _INPUTS[name]
    whole = isinstance(step, int)
    if (linked := st.query_params.get(name)) and _parsed(linked, whole) is None:
        wanted = "a whole number" if whole else "a number"
        words.warn([f"The link gives {quoted(linked)}, but this needs {wanted}. It is ignored."])
        del st.query_params[name]
    if (typed := _parsed(remembered(name) or "", whole)) is not None:
        value = typed
    return st.number_input(
        label, value=None if _INPUTS[name].default is None else "min", help=help, step=step,
        format="%d" if whole else "%g", **bound(name, value),
    )  # fmt: skip


def _parsed(text: str, whole: bool) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    # A number input holds no more than this. Written so that NaN fails.
    if not abs(value) < 2**53 or (whole and value != math.floor(value)):
        return None
    return int(value) if whole else value


def _pair(first: str, second: str) -> tuple[Any, Any]:
    left, right = st.columns(2)
    with left:
        one = number(first)
    with right:
        return one, number(second)


def wanted() -> Wanted:
    st.markdown("**Which privacy levels might you need?**")
    epsilon = _pair("low", "high")
    st.markdown("**How do you train today?**")
    sample_rate, steps = _pair("sample_rate", "steps")
    learning_rate, tuned_at = _pair("learning_rate", "tuned_at")
    last = remembered("optimizer")
    optimizer = st.radio(
        "Optimizer", list(OPTIMIZERS), format_func=OPTIMIZERS.__getitem__, horizontal=True,
        help="It changes the learning rates, and no ε. For AdamW, choose Adam.",
        **bound("optimizer", last if last in OPTIMIZERS else "sgd"),
    )  # fmt: skip
    with st.expander("δ, and fewer checkpoints"):
        delta, checkpoints = number("delta"), number("checkpoints")
    return Wanted(
        epsilon, delta, sample_rate, steps, learning_rate, tuned_at, checkpoints, optimizer
    )


def in_its_words(error: Exception) -> str:
    """The planner's message, with the form's labels in place of Python's arguments."""

    def label(found: re.Match[str]) -> str:
        name = _INPUTS[found[0]].label if found[0] in _INPUTS else found[0]
        return name[0].lower() + name[1:] if found.start() else name

    text = _ARGUMENT.sub(label, str(error))
    return (
        text.replace("least epsilon", "strictest ε")
        .replace("greatest epsilon", "loosest ε")
        .replace("the greatest", "the loosest")
        .replace("epsilon", "ε")
    )
