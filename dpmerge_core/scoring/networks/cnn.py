"""The usual layouts of a small CNN. Tensors tell no stride, padding or pooling."""

import math
from collections.abc import Iterator
from itertools import islice, product

from dpmerge_core.scoring.networks import Shapes, layers, mlp
from dpmerge_core.scoring.networks.layers import Layer

_MOST_CONVOLUTIONS = 8
_MOST_LAYOUTS = 48
_PARTS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def channels(shapes: Shapes) -> int | None:
    """Its input's channels, or None unless the tensors are one chain of convolutions and a head."""
    found = layers.holders(shapes)
    convs = [shape for shape in found.values() if len(shape) == 4]
    norms = [shape for shape in found.values() if len(shape) == 1]
    plain = all(key.split(".")[-1] in _PARTS for key in shapes)
    chained = [shape[0] for shape in convs[:-1]] == [shape[1] for shape in convs[1:]]
    normed = not norms or [shape[0] for shape in norms] == [shape[0] for shape in convs]
    if plain and chained and normed and 0 < len(convs) <= _MOST_CONVOLUTIONS:
        return convs[0][1] if {len(shape) for shape in found.values()} - {1} == {2, 4} else None
    return None


def layouts(
    shapes: Shapes, activation: str | None, groups: int | None, size: tuple[int, int]
) -> list[list[Layer]]:
    """Those that bring an image of `size` to the width of the head, the commonest first."""
    found = layers.holders(shapes)
    convs, norms = ([p for p, shape in found.items() if len(shape) == rank] for rank in (4, 1))
    order = mlp.in_running_order({p: shape for p, shape in found.items() if len(shape) == 2})
    between, head = layers.activation(activation), mlp.stack(order, activation)
    wanted = found[order[0]][1] / found[convs[-1]][0]
    fitting: dict[str, list[Layer]] = {}
    for plan, pool, whole in _plans([found[conv][2] for conv in convs]):
        chain, sides = [], size
        for at, (conv, (stride, padding, pooled)) in enumerate(zip(convs, plan, strict=True)):
            chain.append(Layer("Conv2d", {"stride": stride, "padding": padding}, conv))
            chain += [norm(norms[at], shapes, groups)] if norms else []
            chain.append(between)
            height, width = (
                (side + 2 * padding - kernel) // stride + 1
                for side, kernel in zip(sides, found[conv][2:], strict=True)
            )
            sides = (height, width)
            if pooled:
                chain.append(Layer(pool, {"kernel_size": 2, "stride": pooled}))
                sides = ((height - 2) // pooled + 1, (width - 2) // pooled + 1)
            if min(sides) < 1:
                break
        else:
            if wanted == (1 if whole else math.prod(sides)):
                chain += [Layer("AdaptiveAvgPool2d", {"output_size": 1})] if whole else []
                chain += [Layer("Flatten"), *head]
                fitting.setdefault(layers.describe(chain), chain)
    return list(islice(fitting.values(), _MOST_LAYOUTS))


def _plans(kernels: list[int]) -> Iterator[tuple[list[tuple[int, int, int]], str, bool]]:
    """Each convolution's (stride, padding, pooling stride), the pooling, and a global average."""
    count = len(kernels)
    places = [[True] * count, [*[True] * (count - 1), False], [at % 2 == 1 for at in range(count)]]
    places += [[at == count - 1 for at in range(count)], [False] * count]
    paddings = [[k // 2 for k in kernels], [0] * count, [1] * count]
    # The MNIST networks of Opacus's and TF Privacy's examples pad only the first convolution.
    paddings += [[(kernels[0] - 1) // 2, *[0] * (count - 1)], [2, *[0] * (count - 1)]]
    strides = [(1, 2), (2, 1), (2, 2)]
    for (stride, step), place, padding, pool, whole in product(
        strides, places, paddings, ("MaxPool2d", "AvgPool2d"), (False, True)
    ):
        yield (
            [(stride, p, step * here) for p, here in zip(padding, place, strict=True)],
            pool,
            whole,
        )


def norm(prefix: str, shapes: Shapes, groups: int | None) -> Layer:
    if f"{prefix}running_mean" in shapes:
        return Layer("BatchNorm2d", prefix=prefix)
    # What Opacus's ModuleValidator.fix chooses.
    count = groups or math.gcd(32, shapes[f"{prefix}weight"][0])
    return Layer("GroupNorm", {"num_groups": count}, prefix)
