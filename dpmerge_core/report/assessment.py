"""The guided assessment, in the order of GDPR Article 35(7) and the ICO's template."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import pydantic
from pydantic import Field

from dpmerge_core.messages import InputError
from dpmerge_core.portfolio import tables

FORMAT = "dpmerge-assessment"
FORMAT_VERSION = 1
LONGEST_ANSWER, MOST_ROWS = 20_000, 200
YES, NO = "Yes", "No"
LIKELIHOODS = ("Remote", "Possible", "Probable")
SEVERITIES = ("Minimal", "Significant", "Severe")

Text = Annotated[str, Field(max_length=LONGEST_ANSWER)]
Number = Annotated[float, Field(ge=0, le=1e15)]


@dataclass(frozen=True)
class Question:
    key: str  # stored, so it never changes
    text: str
    choices: tuple[str, ...] = ()
    kind: str = "long"  # or 'short' or 'date', where there are no choices


def _yes_no(key: str, text: str) -> Question:
    return Question(key, text, (YES, NO))


SECTIONS = {
    "The processing": (
        Question("title", "Name of the project", kind="short"),
        Question("controller", "Controller", kind="short"),
        Question("purpose", "What is the model for, and who will get it?"),
        Question("data", "Whose data is it, what does it hold, and where does it come from?"),
        _yes_no(
            "special_categories", "Does it hold special categories of data, or data about children?"
        ),
        Question(
            "lawful_basis",
            "Lawful basis (Article 6)",
            (
                "Consent",
                "Contract",
                "Legal obligation",
                "Vital interests",
                "Public task",
                "Legitimate interests",
            ),
        ),
        Question(
            "retention", "How long are the data, the input models and the released model kept?"
        ),
    ),
    "Necessity and proportionality": (
        Question(
            "necessity",
            "Why is this processing needed, and what less intrusive ways were considered?",
        ),
        Question("why_epsilon", "Why is this ε proportionate to the purpose?"),
        Question("rights", "How are people informed, and how can they use their rights?"),
    ),
    "Consultation": (
        Question("consultation", "Who was consulted, and what did they say? If nobody, why not?"),
    ),
    "The guarantee and its trust model": (
        _yes_no("several_records", "Can one person have several of the protected units?"),
        Question(
            "noise_by",
            "Who adds the noise?",
            ("The organisation that holds the data", "A trusted server", "The participants"),
        ),
        _yes_no("noise_verified", "Has anyone verified that the noise is really added?"),
        Question(
            "trusted",
            "Who sees the raw data, the seeds or the unreleased models, and so is trusted?",
        ),
        _yes_no("pretraining", "Did a model start from public pretraining?"),
        _yes_no(
            "vertical",
            "Were several organisations' columns joined on the same people (vertical federated "
            "learning)?",
        ),
        _yes_no(
            "fitted",
            "Was any preprocessing fitted on the private data (a scaler, a vocabulary, class "
            "weights)?",
        ),
        _yes_no("private_validation", "Is the validation data private?"),
        _yes_no("other_runs", "Were other models or statistics made from this data?"),
        _yes_no("counts_tuning", "Does your policy count the choice among models against ε?"),
    ),
    "Measures": (
        Question(
            "input_privacy",
            "Input privacy: what protects the data while it is collected, stored and trained on?",
        ),
        Question(
            "output_privacy",
            "Output privacy: what protects people in what is released, besides the noise?",
        ),
    ),
    "Advice and sign-off": (
        Question("dpo_advice", "The data protection officer's advice"),
        Question("dpo", "Data protection officer", kind="short"),
        Question("advice_followed", "Is the advice accepted? If not, why not?"),
        Question(
            "decision",
            "Decision",
            (
                "Release",
                "Release once the actions are done",
                "Do not release",
                "Consult the supervisory authority",
            ),
        ),
        Question("signatory", "Signed off by", kind="short"),
        Question("signed_on", "Signed on", kind="date"),
        Question("review_on", "To be reviewed on", kind="date"),
    ),
}
QUESTIONS = {question.key: question for section in SECTIONS.values() for question in section}


@dataclass
class RegisteredRisk:
    risk: Text = ""
    likelihood: Text = ""
    severity: Text = ""
    measures: Text = ""
    likelihood_after: Text = ""
    severity_after: Text = ""


@dataclass
class Action:
    action: Text = ""
    owner: Text = ""
    due: Text = ""


@dataclass
class Baseline:
    name: Text
    score: Number | None = None
    groups: dict[str, Number] = field(default_factory=dict)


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


def level(likelihood: str, severity: str) -> str | None:
    """Likelihood × severity, each from 1 to 3."""
    if likelihood not in LIKELIHOODS or severity not in SEVERITIES:
        return None
    product = (LIKELIHOODS.index(likelihood) + 1) * (SEVERITIES.index(severity) + 1)
    return f"{'Low' if product <= 2 else 'Medium' if product <= 4 else 'High'} ({product})"


def to_json(assessment: Assessment) -> str:
    return json.dumps(
        {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(assessment)},
        indent=2,
        ensure_ascii=False,
    )


def read(path: Path) -> Assessment:
    try:
        document = tables.read_json(path)
        if (document["format"], document["format_version"]) != (FORMAT, FORMAT_VERSION):
            raise KeyError("format")
        found = pydantic.TypeAdapter(Assessment).validate_python(document)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{path.name}: {'.'.join(map(str, first['loc']))}: {first['msg']}. Correct it."
        ) from None
    except (KeyError, TypeError):
        raise InputError(
            f"{path.name}: this is not an assessment that this dpmerge reads. Save one on the "
            "Report page."
        ) from None
    for key, answer in found.answers.items():
        if key not in QUESTIONS:
            raise InputError(f"{path.name}: there is no question {key[:60]!r}. Correct its key.")
        if (choices := QUESTIONS[key].choices) and answer:
            if not (same := [c for c in choices if c.casefold() == answer.strip().casefold()]):
                raise InputError(f"{path.name}: {key} must be one of: {', '.join(choices)}.")
            found.answers[key] = same[0]
    return found
