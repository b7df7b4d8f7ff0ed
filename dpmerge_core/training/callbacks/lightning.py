"""`watch` as a Lightning callback."""

import sys
from typing import TYPE_CHECKING, Any

from dpmerge_core.common.errors import InputError
from dpmerge_core.training.callbacks.base import Watching

# Lightning is published under two names, and each refuses the other's callbacks.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback


class Lightning(Watching, Callback):
    """Watches `Trainer.fit`. The module, optimizer and loader are the trainer's, unless given.

    Args:
        path: The run's folder.
        **options: As for `dpmerge.watch`.

    Example:
        >>> callback = dpmerge.callbacks.Lightning("runs/heart", dataset="patients 2026")
        >>> lightning.Trainer(callbacks=[callback]).fit(model, loader)  # doctest: +SKIP
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if len(trainer.optimizers) != 1 and "optimizer" not in self._options:
            raise InputError("dpmerge.watch: there are several optimizers. Pass the private one.")
        optimizer = trainer.optimizers[0]
        self._begin(module=pl_module, optimizer=optimizer, data_loader=trainer.train_dataloader)
        # Lightning has begun the first pass already, on torch's seeded generator. Begin it again.
        iter(trainer.fit_loop._data_fetcher)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        trainer.should_stop |= self._finished

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._save()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.close(exception)
