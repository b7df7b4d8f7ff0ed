"""Checks an export: recomputes ε from the certificate, and the hashes of the weights."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpmerge_core import storage
from dpmerge_core.accounting.figures import Figure, or_infinity
from dpmerge_core.messages import InputError, listing
from dpmerge_core.portfolio import certified, limits, text
from dpmerge_core.release import card, certificate
from dpmerge_core.release.weights import ADAPTER_FILES, WEIGHT_FILES

# Round-off differs between machines in the seventh digit.
_BELOW = 1 - 2e-6
# A later accountant may be a little tighter. More than this, and the certificate was edited.
_ABOVE = 1.05


@dataclass(frozen=True)
class Verification:
    certified: Figure  # as recomputed
    delta: float
    checked: tuple[str, ...]  # the weight files that were found
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(path: str | os.PathLike[str]) -> Verification:
    """`path` is an export, its public/ folder or its certificate."""
    path = Path(path)
    places = (path / "public" / "certificate.json", path / "certificate.json", path)
    file = next((place for place in places if place.is_file()), None)
    if file is None or file.suffix.lower() == ".zip":
        raise InputError(
            f"{path}: found no certificate.json. Give the folder of an unzipped export."
        )
    document = _read(file)
    try:
        statement = certificate.from_json(document)
        recomputed = {"certified": statement.figure(), "released_model": statement.own_figure()}
        problems = [
            p for key, figure in recomputed.items() for p in _compare(key, document[key], figure)
        ]
        hashes = {name: document["sha256"][name] for name in WEIGHT_FILES}
        hashes |= {n: document["sha256"][n] for n in ADAPTER_FILES if n in document["sha256"]}
        problems += _card_problems(file.with_name("README.md"), document)
    except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{file}: the certificate is damaged ({fault}). Get it again.") from None
    present = tuple(name for name in hashes if (file.parent / name).is_file())
    if not any(name.endswith((".pt", ".safetensors")) for name in present):
        problems.append(f"Neither of {listing(WEIGHT_FILES)} is beside the certificate.")
    problems += [
        f"{name} is not the file that was certified: its hash differs."
        for name in present
        if storage.sha256(file.parent / name) != hashes[name]
    ]
    return Verification(recomputed["certified"], statement.delta, present, tuple(problems))


def _read(file: Path) -> Mapping[str, Any]:
    limits.check_size(file, 16 * limits.METADATA_BYTES, "a certificate")
    try:
        document = json.loads(text.decode(file.read_bytes(), file))
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != certified.FORMAT:
        raise InputError(f"{file}: this is not a whole dpmerge certificate. Get it again.")
    if document.get("format_version") != certified.FORMAT_VERSION:
        raise InputError(
            f"{file}: its format_version is not one that this dpmerge reads. Upgrade dpmerge."
        )
    return document


def _card_problems(path: Path, document: Mapping[str, Any]) -> list[str]:
    """People add to the card, so only its figures are held to the certificate."""
    if not path.is_file() or path.stat().st_size > limits.METADATA_BYTES:
        return []
    found, written = (
        card.figures_in(t)
        for t in (text.decode(path.read_bytes(), path), card.model_card(document))
    )
    return [
        f"README.md states {figure}, which the certificate does not."
        for figure in found
        if figure not in written
    ]


def _compare(key: str, stated: Mapping[str, Any], figure: Figure) -> list[str]:
    problems = []
    for name in ("epsilon", "pld", "rdp"):
        if stated[name] is None and name != "epsilon":
            continue
        theirs, ours = float(stated[name]), or_infinity(getattr(figure, name))
        if not ours * _BELOW <= theirs <= ours * _ABOVE + 1e-9:
            problems.append(
                f"{key}.{name} is stated as {theirs:.7g}, but the steps give {ours:.7g}."
            )
    return problems
