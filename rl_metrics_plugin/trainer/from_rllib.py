"""Translates a config that was written for any release of RLlib, and says what has changed."""

import dataclasses
import re
from collections.abc import Mapping, Set
from fnmatch import fnmatchcase
from typing import Any

from rl_metrics_plugin.trainer import rllib_table as table
from rl_metrics_plugin.trainer.rllib_conversions import (
    CONVERSIONS,
    CONVERTED,
    FROM_RLLIB,
    TranslatedConfig,
    convert_meanings,
    one_stack,
)

_DEPRECATED = -1  # RLlib's mark for a setting that it no longer reads.
_DEFAULT_CALLBACKS = re.compile(r"\.(RLlibCallback|DefaultCallbacks)'>")
_MOST_NAMED = 12


def translate(given: Mapping[Any, Any], ours: Set[str], *, is_appo: bool) -> TranslatedConfig:
    """Return `given` in this trainer's settings, which `ours` names as flat keys.

    What is neither ours nor RLlib's stays, for the parser to refuse.
    """
    translation = TranslatedConfig(given, is_appo=is_appo)
    if not isinstance(translation.said_from_rllib, bool | None):
        translation.refuse(
            FROM_RLLIB, f"{FROM_RLLIB} must be true or false, not {given[FROM_RLLIB]!r}."
        )
    if translation.is_complete:
        translation.ignore(*(key for key, value in given.items() if _is_deprecated(value)))
    if isinstance(translation.values.get("multiagent"), Mapping):
        translation.values |= translation.values.pop("multiagent")
    _rename(translation)
    _flatten_model(translation)
    _rename(translation)
    one_stack(translation)
    converted = {*CONVERTED.split(), *table.SPELLINGS}
    for key in [key for key in translation.values if key not in ours and key not in converted]:
        _judge(translation, str(key))
    for convert in CONVERSIONS:
        convert(translation)
    convert_meanings(translation)
    _respell(translation)
    _nest_model(translation)
    return translation


def _respell(translation: TranslatedConfig) -> None:
    """Give each setting its one name. This comes last, since conversions read RLlib's names."""
    values = translation.values
    if "num_sgd_iter" in values and "sgd_minibatch_size" not in values:
        values.setdefault("minibatch_size", None)  # That name counts the updates of a batch.
    for spelling, ours in table.SPELLINGS.items():
        if spelling not in values:
            continue
        value = values.pop(spelling)
        if ours not in values:
            values[ours] = value
            translation.spellings[ours] = spelling
            translation.origins[ours] = translation.origins.get(spelling, spelling)
        elif values[ours] != value:
            problem = f"{ours} and {spelling} are one setting, and differ. Give only one."
            translation.refuse(spelling, problem)


def _is_deprecated(value: Any) -> bool:
    return isinstance(value, int) and value == _DEPRECATED


def _rename(translation: TranslatedConfig) -> None:
    for theirs, ours in table.RENAMED.items():
        if theirs not in translation.values:
            continue
        value = translation.values.pop(theirs)
        if value is None or (translation.is_complete and ours in translation.values):
            translation.ignored.append(theirs)
        elif translation.values.get(ours, value) != value:
            translation.refuse(
                theirs, f"{theirs} and {ours} are one setting, and differ. Give only one."
            )
        elif ours in CONVERTED.split():  # Its conversion says what becomes of it.
            translation.origins[ours] = theirs
            translation.values[ours] = value
        else:
            translation.put(ours, value, origin=theirs)


def _flatten_model(translation: TranslatedConfig) -> None:
    """The new API stack has the model's settings in `model_config`, and does not read `model`."""
    newer = translation.values.get("model_config")
    if dataclasses.is_dataclass(newer) and not isinstance(newer, type):
        newer = dataclasses.asdict(newer)
    if isinstance(newer, Mapping):
        del translation.values["model_config"]
        if newer or (
            translation.is_complete and translation.values.get("enable_rl_module_and_learner")
        ):
            older = translation.values.get("model")
            if isinstance(older, Mapping) and (older.get("use_lstm") or older.get("custom_model")):
                translation.cautions.append("model is left out, as on RLlib's new API stack.")
            translation.ignore("model")
            translation.values["model"] = newer
            translation.has_model_config = True
            translation.origins |= {f"model.{key}": f"model_config.{key}" for key in newer}
            translation.translated += ["model_config becomes model"] if newer else []
    elif "model_config" in translation.values:
        translation.refuse("model_config", f"model_config must be a dict, not {newer!r:.60}.")
    if isinstance(translation.values.get("model"), Mapping):
        translation.values |= {
            f"model.{k}": value for k, value in translation.values.pop("model").items()
        }


def _nest_model(translation: TranslatedConfig) -> None:
    keys = [key for key in translation.values if str(key).startswith("model.")]
    if model := {key.removeprefix("model."): translation.values.pop(key) for key in keys}:
        translation.values["model"] = model


def _judge(translation: TranslatedConfig, key: str) -> None:
    """Accept or refuse a setting that this trainer does not have."""
    value = translation.values.get(key)
    if row := unsupported_row(key):
        is_unset = value is None or _is_deprecated(value) or (not row.usual and not value)
        if is_unset or value in (*row.usual, {}) or _DEFAULT_CALLBACKS.search(str(value)):
            translation.ignore(key)
        else:
            translation.refuse(key, f"{key}: {value!r:.60} is not supported here. {row.instead}.")
    elif is_without_effect(key):
        translation.ignore(key)
    elif translation.is_complete:  # It is of another release of RLlib, and so no misspelling.
        if value and not _is_deprecated(value):
            translation.cautions.append(f"{key} is not known here, and is left out.")
        translation.ignore(key)


def unsupported_row(key: str) -> table.Unsupported | None:
    return next((row for row in table.UNSUPPORTED if _matches(key, row.keys)), None)


def is_without_effect(key: str) -> bool:
    return any(_matches(key, patterns) for patterns in table.WITHOUT_EFFECT.values())


def _matches(key: str, patterns: str) -> bool:
    return any(
        fnmatchcase(key, pattern) and key.startswith("model.") == pattern.startswith("model.")
        for pattern in patterns.split()
    )


def note(translation: TranslatedConfig) -> str | None:
    """Return what a user should know of a translation, or None if there is nothing."""
    lines = list(translation.cautions)
    lines += [f"{text}." for text in translation.translated]
    if translation.is_complete:
        lines.append("The settings for RLlib's own machinery change nothing here.")
    elif translation.ignored:
        more = len(translation.ignored) - _MOST_NAMED
        named = ", ".join(translation.ignored[:_MOST_NAMED]) + (
            f" and {more} more" if more > 0 else ""
        )
        lines.append(f"Without effect here: {named}.")
    if translation.is_from_rllib:
        lines.insert(0, "This config is RLlib's. What it leaves out takes this trainer's defaults.")
    return "\n  ".join(lines) or None


def translate_stop_key(key: str) -> str:
    """Return our name for one of RLlib's result keys, and any other key as it is."""
    for pattern, ours in table.STOP_KEYS.items():
        if key != "episode_reward_mean" and (match := re.fullmatch(pattern, key)):
            return match.expand(ours)
    return key
