"""A script's own settings files: config.yaml, args.json, training_args.bin and their like."""

import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from dpmerge_core.common import limits, storage
from dpmerge_core.common.errors import InputError
from dpmerge_core.formats.rows import Row
from dpmerge_core.reading import text
from dpmerge_core.reading.settings.doubts import Doubt
from dpmerge_core.reading.settings.flattening import Pairs
from dpmerge_core.reading.settings.kinds import Kind
from dpmerge_core.reading.settings.names import vocabulary, words_of
from dpmerge_core.reading.settings.saved import read_saved, saved_settings
from dpmerge_core.reading.settings.stated import Setting, doubts_among
from dpmerge_core.reading.settings.values import UNREADABLE
from dpmerge_core.reading.tables import runs_table

SUFFIXES = (".json", ".yaml", ".yml", ".toml")
WORDS = vocabulary(
    "config configuration cfg conf args arguments hparams hyperparameters hyperparams params "
    "parameters settings options opts flags overrides"
)
# Hugging Face's other files. An adapter's own is read with the adapter.
_NOT_TRAINING = vocabulary("tokenizer generation preprocessor processor adapter sweep")


def is_settings_file(path: Path) -> bool:
    words = set(words_of(path.stem))
    named = path.suffix.lower() in SUFFIXES and words & WORDS and not words & _NOT_TRAINING
    return bool(named or path.name.lower() == "training_args.bin") and path.is_file()


def read_settings_file(path: Path) -> Row:
    return read_saved(path.name, _settings(path, storage.stamp(path)))


def doubts_in(path: Path) -> list[Doubt]:
    """For a file that may or may not be about a model: all that could raise ε, as doubts."""
    settings = _settings(path, storage.stamp(path))
    found = (one for one in doubts_among(settings, settings) if one.kind is not Kind.SECOND_VALUE)
    return [Doubt(one.name, one.value, path.name) for one in found]


@lru_cache(maxsize=4 * limits.MODELS)
def _settings(path: Path, stamp: object) -> list[Setting]:
    try:
        settings = saved_settings(_contents(path))
    except (InputError, ValueError, RecursionError, yaml.YAMLError):
        return [Setting(path.name, UNREADABLE, UNREADABLE, None)]
    if any(one.name == "transformers_version" for one in settings):
        return [one for one in settings if _may_be_about_training(one)]
    return settings


def _may_be_about_training(setting: Setting) -> bool:
    """A Hugging Face config.json describes a network, whose parts have nodes, views and noise."""
    name = words_of(setting.name)
    marks = vocabulary("dp privacy private opacus accumulation world gpus poisson")
    return bool(marks & set(name))


def _contents(path: Path) -> Any:
    limits.check_size(path, limits.METADATA_BYTES, "a settings file")
    suffix = path.suffix.lower()
    if suffix == ".bin":
        from dpmerge_core.reading.checkpoints.opening import open_checkpoint

        return open_checkpoint(path)
    if suffix == ".json":
        return runs_table.read_json(path, Pairs)
    content = text.decode(path.read_bytes(), path)
    if suffix == ".toml":
        return tomllib.loads(content)
    # This loader builds only text, lists and dicts, whatever Python tags the file has.
    return list(yaml.load_all(content, yaml.BaseLoader))
