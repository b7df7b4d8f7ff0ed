"""`watch` as a callback for the Hugging Face Trainer."""

import atexit
from typing import Any, Self

from transformers import TrainerCallback

from dpmerge_core.training.callbacks.base import Watching


class HuggingFace(Watching, TrainerCallback):
    """Watches `Trainer.train`. The module, optimizer and loader are the Trainer's, unless given.

    The Trainer tells no callback of an exception. The last checkpoint is then saved when Python
    exits, or at once if `train` is called inside `with callback:`.

    Args:
        path: The run's folder.
        **options: As for `dpmerge.watch`.

    Example:
        >>> callback = dpmerge.callbacks.HuggingFace("runs/notes", dataset="patients 2026")
        >>> trainer.add_callback(callback)  # doctest: +SKIP
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def on_train_begin(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        # Accelerate wraps both.
        optimizer = getattr(found["optimizer"], "optimizer", found["optimizer"])
        loader = getattr(found["train_dataloader"], "base_dataloader", found["train_dataloader"])
        self._begin(module=found["model"], optimizer=optimizer, data_loader=loader)
        atexit.register(self.close)

    def on_step_end(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        # The Trainer clears only the model's gradients, and Opacus needs its own cleared.
        self._optimizer.zero_grad()
        control.should_training_stop |= self._finished

    def on_save(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        self._save()

    def on_train_end(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        self.close()

    def close(self, error: BaseException | None = None) -> None:
        atexit.unregister(self.close)
        super().close(error)
