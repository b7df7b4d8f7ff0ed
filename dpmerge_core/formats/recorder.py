"""The recorder's metadata: the runs table's columns, as text in a safetensors header."""

import re
import secrets

VERSION = 1
# A header with this key has a history that was measured, and not read from an accountant.
WATCHED = "dpmerge_watched"
# For resuming: the checksum by which `watch` knows these weights again, and its counters.
WEIGHTS = "dpmerge_weights"
STEPS = "dpmerge_steps"
EPOCHS = "dpmerge_epochs"
OPTIMIZER = "dpmerge_optimizer"  # the checksum of the optimizer's state at these weights
PLAN = "dpmerge_plan"  # which plan was followed, and for how many steps
TRAINED = "dpmerge_trained"  # a mark of each trained tensor, by which a fine-tuned model is known
# Which parent is meant, since names repeat: 'RUN_ID:STEPS', or 'sha256:' and an export's hash.
PARENT = "dpmerge_parent"
EXPORT = "sha256"
# Header keys that are no column of the runs table.
OWN_KEYS = (
    "format", "dpmerge_version", WATCHED, WEIGHTS, STEPS, EPOCHS, OPTIMIZER, PLAN, TRAINED, PARENT,
)  # fmt: skip
# Of the hidden file beside a watched run's checkpoints, which holds the optimizer's state.
RESUME_VERSION = 1
_PREFIX = "recorded-"


def header(cells: dict[str, str]) -> dict[str, str]:
    return {"format": "pt", "dpmerge_version": str(VERSION), **cells}


def new_run_id() -> str:
    return _PREFIX + secrets.token_hex(8)


def is_run_id(run_id: str | None) -> bool:
    return bool(re.fullmatch(_PREFIX + "[0-9a-f]{16}", run_id or ""))
