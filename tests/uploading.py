"""The ways in which files reach dpmerge. Each of ROUTES takes a folder to its portfolio."""

import io
import shutil
import tempfile
from pathlib import Path

from dpmerge import load_portfolio
from dpmerge_core.workspace import copying, intake, packing
from dpmerge_core.workspace.store import Workspace


def upload(space, *files):
    """Each is a path, or (name, content)."""
    pairs = [(f.name, f.read_bytes()) if hasattr(f, "name") else f for f in files]
    return intake.add_files(
        space, [(n, io.BytesIO(b.encode() if isinstance(b, str) else b)) for n, b in pairs]
    )


def upload_folder(space, folder, flat=False):
    """With `flat`, as a browser sends files that were picked one by one."""
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    names = [f.name if flat else f.relative_to(folder.parent).as_posix() for f in files]
    streams = [io.BytesIO(file.read_bytes()) for file in files]
    return intake.add_files(space, zip(names, streams, strict=True))


def _portfolio(space):
    draft = space.draft()
    assert not draft.problems
    return draft.portfolio


def as_folder(folder):
    space = Workspace("folder")
    assert not upload_folder(space, folder).errors
    return _portfolio(space)


def as_zip(folder):
    space = Workspace("zip")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.make_archive(f"{scratch}/runs", "zip", folder)
        assert not upload_folder(space, Path(scratch), flat=True).errors
    return _portfolio(space)


def as_saved_workspace(folder):
    copying.import_portfolio(space := Workspace("imported"), folder)
    packing.pack(space, saved := space.folder / "saved.dpmerge")
    packing.unpack(space := Workspace("opened"), saved)
    return _portfolio(space)


ROUTES = (load_portfolio, as_folder, as_zip, as_saved_workspace)
