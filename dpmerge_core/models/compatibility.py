"""Whether models can be averaged, judged without loading them."""

from collections.abc import Sequence

from dpmerge_core.messages import InputError, quoted
from dpmerge_core.portfolio.values import Model

# What the tensors do not tell, and an average cannot blend.
_SETTINGS = ("activation", "classes")


def check_averageable(models: Sequence[Model]) -> None:
    loaded = [(model, model.checkpoint.tensors) for model in models if model.checkpoint]
    for model, tensors in loaded[1:]:
        first, expected = loaded[0]
        fault = None
        if odd := sorted(expected.keys() ^ tensors.keys()):
            fault = f"only one of them has {quoted(odd[0])}"
        elif odd := [key for key in expected if expected[key].shape != tensors[key].shape]:
            shapes = " against ".join(str(t[odd[0]].shape) for t in (expected, tensors))
            fault = f"the shapes of {quoted(odd[0])} differ, {shapes}"
        elif odd := [
            k for k in _SETTINGS if len({m.fields[k] for m in models if k in m.fields}) > 1
        ]:
            fault = f"the models' {odd[0]} differs"
        if fault:
            raise InputError(
                f"{_label(first)} and {_label(model)} cannot be averaged: {fault}. Give one of "
                "them no weight, or pick one at random (RS), which allows different architectures."
            )


def _label(model: Model) -> str:
    return f"{model.name} ({model.file.name})" if model.file else model.name


def same_trained_tensors(models: Sequence[Model]) -> bool:
    """False where some pair shares a tensor, so left it frozen, that another model trained."""
    loaded = [model.checkpoint.tensors for model in models if model.checkpoint]
    return all(
        len({tensors[key].digest for tensors in loaded}) in (1, len(loaded))
        for key in (loaded[0] if loaded else ())
    )
