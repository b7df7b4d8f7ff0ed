"""A question that stops a model's figure until someone answers it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dpmerge_core.common.display import listing
from dpmerge_core.common.errors import InputError


@dataclass(frozen=True)
class Question:
    """Two are equal if they ask the same, even where a value or a file differs."""

    text: str = field(compare=False)
    columns: tuple[str, ...]  # that can answer it
    settings: tuple[str, ...] = ()  # that it is about; accounted_for can name them
    # What someone vouches for by naming them there.
    vouched: str = ""


class Unanswered(InputError):
    def __init__(self, where: str, questions: Sequence[Question]) -> None:
        super().__init__(message(where, questions))
        self.where, self.questions = where, tuple(questions)


def message(where: str, questions: Sequence[Question]) -> str:
    return "\n".join(f"{where}: {question.text}" for question in questions)


def said_once(waiting: Mapping[str, Unanswered]) -> dict[str, str]:
    """By model name. Models with the same questions get one message between them."""
    groups: dict[tuple[Question, ...], list[str]] = {}
    for name, error in waiting.items():
        groups.setdefault(error.questions, []).append(name)
    messages: dict[str, str] = {}
    for questions, (first, *others) in groups.items():
        text = message(waiting[first].where, questions)
        text += f" The same is asked of {listing(others)}." * bool(others)
        messages |= dict.fromkeys([first, *others], text)
    return messages


def askers(waiting: Mapping[str, Unanswered]) -> dict[Question, list[str]]:
    """Each question, and the models that wait for it."""
    found: dict[Question, list[str]] = {}
    for name, error in waiting.items():
        for question in error.questions:
            found.setdefault(question, []).append(name)
    return found
