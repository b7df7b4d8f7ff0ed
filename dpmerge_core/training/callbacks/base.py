"""Opens and closes a watched run from a trainer's events."""

import os
from contextlib import ExitStack
from typing import Any

from dpmerge_core.training.callbacks import splitting
from dpmerge_core.training.watch import watch
from dpmerge_core.training.watching.run import WatchedRun


class Watching:
    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._path, self._options = path, options
        self._stack: ExitStack | None = None
        self.run: WatchedRun | None = None

    def _begin(self, **from_trainer: Any) -> None:
        """What the user passed comes before what the trainer has."""
        self.close()
        options = {"engine": None, **from_trainer, **self._options}
        self._optimizer = options["optimizer"]
        with ExitStack() as stack:
            stack.enter_context(splitting.to_stated_length(self._optimizer))
            self.run = stack.enter_context(watch(self._path, **options))
            self._stack = stack.pop_all()

    @property
    def _finished(self) -> bool:
        return bool(self.run and self.run.finished)

    def _save(self) -> None:
        """With each of the trainer's own checkpoints, so that resuming from one is recognised."""
        if self.run and self._stack:
            self.run.save()

    def close(self, error: BaseException | None = None) -> None:
        """Saves the last checkpoint, and stops watching."""
        stack, self._stack = self._stack, None
        if stack:
            stack.__exit__(type(error) if error else None, error, None)
