"""Uploads, as the Models page makes them."""

import io

from dpmerge_core.workspace import intake


def upload(space, *files):
    """Each is a path, or (name, content)."""
    pairs = [(f.name, f.read_bytes()) if hasattr(f, "name") else f for f in files]
    return intake.add_files(
        space, [(n, io.BytesIO(b.encode() if isinstance(b, str) else b)) for n, b in pairs]
    )
