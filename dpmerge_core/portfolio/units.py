"""What an ε protects, under the names that people give it."""

from dpmerge_core.reading.text import key_of

_SYNONYMS = {
    "record": ("record", "example", "sample", "row"),
    "person": ("person", "people", "user", "individual", "patient", "customer"),
}


def unit_key(unit: str) -> str:
    key = key_of(unit).removesuffix("level").removesuffix("s") or unit
    return next((name for name, words in _SYNONYMS.items() if key in words), key)


def same_unit(first: str, second: str) -> bool:
    return unit_key(first) == unit_key(second)
