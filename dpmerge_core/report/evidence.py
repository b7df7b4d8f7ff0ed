"""An audit's part of the report."""

from dpmerge_core.audit import hidden_state
from dpmerge_core.audit.hidden_state import Audit
from dpmerge_core.common.display import show_epsilon
from dpmerge_core.merging.evaluation import Evaluation
from dpmerge_core.report.blocks import Block, table


def rows(audit: Audit, evaluation: Evaluation) -> list[list[str]]:
    found = [
        ["Audited: a lower bound", f"{audit.epsilon:g}"],
        ["Audited, if the trade-off curve is a Gaussian one", f"{audit.gaussian_epsilon:g}"],
        ["Step-wise: an estimate", show_epsilon(evaluation.stepwise.epsilon)],
        ["Certified: an upper bound", show_epsilon(evaluation.certified.epsilon)],
    ]
    return [row for row in found if row[1] != "n/a"]


def blocks(audit: Audit | None, evaluation: Evaluation) -> list[Block]:
    if audit is None:
        return []
    return [
        Block("heading", "An audit of the figure"),
        Block("text", audit.verdict(evaluation)),
        table(["Figure", "ε"], rows(audit, evaluation), 5),
        Block("note", f"{audit.method} {hidden_state.SCOPE}"),
    ]
