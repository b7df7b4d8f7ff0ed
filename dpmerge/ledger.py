"""Each dataset's budget. docs/ledger.md lists what stays stable."""

from dpmerge_core.ledger.keeping import register
from dpmerge_core.ledger.planning import Fit, check

__all__ = ["Fit", "check", "register"]
