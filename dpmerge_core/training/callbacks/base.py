"""Opens and closes a watched run from a trainer's events."""

import os
from typing import TYPE_CHECKING, Any

from dpmerge_core.training.watch import watch

if TYPE_CHECKING:
    from dpmerge_core.training.watching.run import WatchedRun


class Watching:
    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._path, self._options = path, options
        self._open = False
        self.run: WatchedRun | None = None

    def _begin(self, **from_trainer: Any) -> None:
        """What the user passed comes before what the trainer has."""
        self.close()
        self.run = watch(self._path, **{"engine": None, **from_trainer, **self._options})
        self.run.__enter__()
        self._open = True

    def _save(self) -> None:
        """With each of the trainer's own checkpoints, so that resuming from one is recognised."""
        if self.run and self._open:
            self.run.save()

    def close(self, error: BaseException | None = None) -> None:
        """Saves the last checkpoint, and stops watching."""
        if self.run and self._open:
            self._open = False
            self.run.__exit__(None, error, None)
