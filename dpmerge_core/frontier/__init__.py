"""The Pareto frontiers of RS and LC, and the best merge for a goal."""

from collections.abc import Iterable
from dataclasses import dataclass

from dpmerge_core.merging.merge import Merge

# A limit is approached no closer than this, which leaves room for the export's second opinion.
MARGIN = 1 - 2e-4


@dataclass(frozen=True)
class Point:
    price: float  # ε, or a hit rate
    score: float
    merge: Merge


def pareto(points: Iterable[Point]) -> list[Point]:
    """The points that nothing more private matches, from the most private on."""
    kept: list[Point] = []
    for point in sorted(points, key=lambda point: (point.price, -point.score)):
        if point.price < float("inf") and (not kept or point.score > kept[-1].score):
            kept.append(point)
    return kept
