"""Chooses how to run a model: as the operator or the metadata says, else as its tensors show."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from dpmerge_core.common.display import quoted
from dpmerge_core.portfolio.metadata import Training
from dpmerge_core.reading.factories import Factory
from dpmerge_core.scoring import Unscorable
from dpmerge_core.scoring.networks import Network, Shapes, layers, mlp, modules, named, resnet

OWN_CODE = "--model my_models:build"


def network_for(
    shapes: Shapes,
    training: Training,
    factories: Sequence[Factory],
    small_cnn: Callable[[], Network | None],
) -> Network:
    misfit = None
    for factory in factories:
        try:
            return _built_by(factory, shapes)
        except Unscorable as reason:
            misfit = misfit or reason
    try:
        network = _without_code(shapes, training) or small_cnn()
    except Unscorable as reason:
        if reason.needs or reason.command:
            raise misfit or reason from None
        network, misfit = None, misfit or reason
    if network is None:
        why = misfit.reason if misfit else "its tensors show no architecture that dpmerge knows."
        raise Unscorable(
            f"{why} Name it in the architecture column (timm:NAME or hf:NAME), or write a "
            "my_models.py whose build() returns your nn.Module.",
            ("architecture",),
            f"dpmerge app {OWN_CODE}",
        )
    if misfit:
        return replace(network, description=f"{network.description}, since {misfit.reason[:-1]}")
    return network


def _without_code(shapes: Shapes, training: Training) -> Network | None:
    if training.layers is not None:
        chain = layers.bound(layers.parse(training.layers), shapes)
        return layers.network(chain, shapes, layers.describe(chain))
    return (
        named.infer((training.architecture or ""), shapes)
        or mlp.infer(shapes, training.activation)
        or resnet.infer(shapes, training)
    )


def _built_by(factory: Factory, shapes: Shapes) -> Network:
    try:
        module = factory.build()
    except Exception as error:
        raise Unscorable(f"{factory.name} failed with {quoted(repr(error))}.") from None
    if not isinstance(module, nn.Module):
        raise Unscorable(f"{factory.name} returned no nn.Module.")
    module = modules.with_group_norm(module, shapes)
    # What is not trained is the factory's to load, so a file may hold the head or adapters alone.
    frozen = [k for k, t in module.state_dict(keep_vars=True).items() if not t.requires_grad]
    return modules.network(module, shapes, f"the module from {factory.name}", preloaded=frozen)
