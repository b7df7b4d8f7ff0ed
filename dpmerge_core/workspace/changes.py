"""Applies what one tab changed to the latest saved state, which another may have changed too."""

from typing import Any

_ABSENT = object()
# Weights sum to 1, so they change as a whole. So does what Undo brings back.
_WHOLE = ("weights", "previous_rows", "replaced")


def applied(before: Any, after: Any, latest: Any) -> Any:
    """`latest`, with the differences between `before` and `after`. All three are JSON values.

    Objects change key by key, and so do lists of objects that have an `id`. Of two changes to one
    value, this one wins. An edit brings back a row that was deleted meanwhile.
    """
    if before == after:
        return latest
    before = [] if before is _ABSENT and isinstance(after, list) else before
    if all(map(_has_ids, (before, after, latest))):
        keyed = ({item["id"]: item for item in items} for items in (before, after, latest))
        found = applied(*keyed)
        # An order that was changed here is kept.
        order = after if before == latest else found.values()
        return [found[item["id"]] for item in order]
    if not (isinstance(after, dict) and isinstance(latest, dict)):
        return after
    before, found = before if isinstance(before, dict) else {}, {}
    for key in {**latest, **after}:
        old, new, now = (one.get(key, _ABSENT) for one in (before, after, latest))
        value = new if key in _WHOLE and old != new else applied(old, new, now)
        if value is not _ABSENT:
            found[key] = value
    return found


def _has_ids(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, dict) and v.get("id") for v in value)
