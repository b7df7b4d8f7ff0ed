"""A ResNet-18 that Opacus can train, under the tensor names that dpmerge runs with no code."""

from collections import OrderedDict

import torch
from torch import nn

GROUPS = 4


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(GROUPS, channels)


class _Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), _norm(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), _norm(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(before, after, 1, stride, bias=False), _norm(after)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Nothing is done in place: Opacus's hooks need each layer's output as it was.
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (inner + self.downsample(x)).relu()


def resnet18(width: int, classes: int = 10) -> nn.Module:
    """`width` is the first stage's channels: 64 in the original."""
    layers = OrderedDict(
        conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False),
        bn1=_norm(width),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    before = width
    for stage in range(4):
        after = width * 2**stage
        layers[f"layer{stage + 1}"] = nn.Sequential(_Block(before, after), _Block(after, after))
        before = after
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(before, classes))
    return nn.Sequential(layers)
