"""The order of a classifier's outputs, from the config.json that Hugging Face saves beside it."""

from pathlib import Path

from dpmerge_core.common import limits
from dpmerge_core.common.errors import InputError
from dpmerge_core.reading.tables import runs_table

CONFIG = "config.json"


def labels_beside(file: Path) -> tuple[str, ...]:
    """The classes' names in output order. Empty where the folder's config.json names none."""
    path = file.with_name(CONFIG)
    # A script's own config.json is none of this module's business, whatever state it is in.
    if not path.is_file() or not _mentions_labels(path):
        return ()
    config = runs_table.read_json(path)
    if not isinstance(config, dict):
        return ()
    field = "id2label" if config.get("id2label") else "label2id"
    given = config.get(field) or {}
    pairs = list(enumerate(given) if isinstance(given, list) else _items(given))
    names = {str(at): str(name) for at, name in pairs}
    if field == "label2id":
        names = {at: name for name, at in names.items()}
    if names.keys() != set(map(str, range(len(pairs)))):
        raise InputError(
            f"{path.parent.name}/{CONFIG}: {field} must number the classes from 0, each once. "
            "Correct it."
        )
    labels = tuple(names[str(at)] for at in range(len(names)))
    unnamed = all(label == f"LABEL_{at}" for at, label in enumerate(labels))
    return () if unnamed or len(labels) < 2 else labels


def _items(given: object) -> list[tuple[object, object]]:
    return list(given.items()) if isinstance(given, dict) else [(given, given)]


def _mentions_labels(path: Path) -> bool:
    with path.open("rb") as file:
        # Without the zero bytes, UTF-16 reads as ASCII.
        start = file.read(limits.METADATA_BYTES).replace(b"\0", b"")
    return b"id2label" in start or b"label2id" in start
