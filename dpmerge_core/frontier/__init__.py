"""The Pareto frontiers of RS and LC, and the best point within a target."""

from collections.abc import Iterable
from dataclasses import dataclass

from dpmerge_core.merge import Merge


@dataclass(frozen=True)
class Point:
    epsilon: float
    accuracy: float
    merge: Merge


def pareto(points: Iterable[Point]) -> list[Point]:
    """The points that nothing more private matches, from the most private on."""
    kept: list[Point] = []
    for point in sorted(points, key=lambda point: (point.epsilon, -point.accuracy)):
        if point.epsilon < float("inf") and (not kept or point.accuracy > kept[-1].accuracy):
            kept.append(point)
    return kept
