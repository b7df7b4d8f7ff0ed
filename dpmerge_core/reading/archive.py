"""Unpacks zips, which can name no file outside their own folder."""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from dpmerge_core.common import limits, progress
from dpmerge_core.common.display import quoted
from dpmerge_core.common.errors import InputError

_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")


def is_litter(parts: tuple[str, ...]) -> bool:
    """What macOS, Office and notebooks leave beside people's files."""
    return any(part.startswith((".", "~$", "__MACOSX", "__pycache__")) for part in parts)


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGES)


def safe_path(name: str) -> PurePosixPath | None:
    """`name` as a relative path, or None if it could lead out of its folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    unsafe = path.is_absolute() or ".." in path.parts or ":" in name or "\0" in name
    too_long = len(path.parts) > limits.NESTING or any(
        len(p.encode(errors="replace")) > 200 for p in path.parts
    )
    return None if unsafe or too_long or not path.parts else path


@contextmanager
def opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """A zip within the limits. Whatever goes wrong in reading it becomes our own error."""
    try:
        limits.check_archive(path)
        with zipfile.ZipFile(path) as zipped:
            yield zipped
    except InputError:
        raise
    except Exception:
        raise InputError(
            f"{path.name}: this zip is damaged, cut short or has a password. Zip the folder again."
        ) from None


def unpack(path: Path, folder: Path) -> None:
    with opened(path) as zipped:
        members = [(m, safe_path(m.filename)) for m in zipped.infolist() if not m.is_dir()]
        for member, inside in progress.track(members, f"Unpacking {path.name}…"):
            if inside is None:
                raise InputError(
                    f"{path.name}: {quoted(member.filename)} is not a plain path inside the "
                    "zip. Zip the folder again, from within it."
                )
            if is_litter(inside.parts):
                continue
            target = folder / inside
            target.parent.mkdir(parents=True, exist_ok=True)
            with zipped.open(member) as source, target.open("xb") as copy:
                shutil.copyfileobj(source, copy)
