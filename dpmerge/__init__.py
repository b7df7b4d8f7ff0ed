"""Merge differentially private models to meet a new ε. docs/api.md lists what stays stable."""

from dpmerge import ledger
from dpmerge_core.accounting.figures import Figure
from dpmerge_core.api import account, audit, export, report, solve
from dpmerge_core.audit.hidden_state import Audit
from dpmerge_core.evaluation import Evaluation
from dpmerge_core.frontier.solution import Solution
from dpmerge_core.merge import Merge
from dpmerge_core.messages import InputError, Refused
from dpmerge_core.portfolio.sources import load_portfolio
from dpmerge_core.portfolio.validation import Validation, load_validation
from dpmerge_core.portfolio.values import Portfolio
from dpmerge_core.recorder import record
from dpmerge_core.release.export import Release
from dpmerge_core.release.verify import Verification, verify

__all__ = [
    "Audit",
    "Evaluation",
    "Figure",
    "InputError",
    "Merge",
    "Portfolio",
    "Refused",
    "Release",
    "Solution",
    "Validation",
    "Verification",
    "account",
    "audit",
    "export",
    "ledger",
    "load_portfolio",
    "load_validation",
    "record",
    "report",
    "solve",
    "verify",
]
