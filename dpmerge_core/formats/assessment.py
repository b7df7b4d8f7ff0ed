"""The answers to the guided assessment, alone as assessment.json and within a workspace."""

import json
from dataclasses import asdict, dataclass, field
from typing import Annotated

from pydantic import Field

FORMAT = "dpmerge-assessment"
FORMAT_VERSION = 1
LONGEST_ANSWER, MOST_ROWS = 20_000, 200
Text = Annotated[str, Field(max_length=LONGEST_ANSWER)]
Number = Annotated[float, Field(ge=0, le=1e15, allow_inf_nan=False)]


@dataclass
class RegisteredRisk:
    risk: Text = ""
    likelihood: Text = ""
    severity: Text = ""
    measures: Text = ""
    likelihood_after: Text = ""
    severity_after: Text = ""
    id: Text = field(default="", compare=False)


@dataclass
class Action:
    action: Text = ""
    owner: Text = ""
    due: Text = ""
    id: Text = field(default="", compare=False)


@dataclass
class Baseline:
    name: Text
    score: Number | None = None
    groups: dict[str, Number] = field(default_factory=dict)
    id: Text = field(default="", compare=False)


@dataclass
class Assessment:
    answers: dict[str, Text] = field(default_factory=dict)
    risks: Annotated[list[RegisteredRisk], Field(max_length=MOST_ROWS)] = field(
        default_factory=list
    )
    actions: Annotated[list[Action], Field(max_length=MOST_ROWS)] = field(default_factory=list)
    baselines: Annotated[list[Baseline], Field(max_length=MOST_ROWS)] = field(default_factory=list)
    # Each harm's chance without the model.
    harms: dict[str, Annotated[float, Field(gt=0, le=1)]] = field(default_factory=dict)
    # For each answer of the sign-off, the figure that stood when it was entered.
    signed_for: dict[str, Text] = field(default_factory=dict)


def to_json(assessment: Assessment) -> str:
    return json.dumps(
        {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(assessment)},
        indent=2,
        ensure_ascii=False,
    )
