"""Translates a config by the table, and words the one note that says what has changed."""

import dataclasses
import re
from collections.abc import Mapping, Set
from fnmatch import fnmatchcase
from typing import Any

from . import conversions, meanings, table
from .draft import FROM_RLLIB, Draft

_DEPRECATED = -1  # RLlib's mark for a setting that it no longer reads.
_DEFAULT_CALLBACKS = re.compile(r"\.(RLlibCallback|DefaultCallbacks)'>")
_MOST_NAMED = 12


def translate(given: Mapping[Any, Any], ours: Set[str], *, is_appo: bool) -> Draft:
    """Return `given` in this trainer's settings, which `ours` names as flat keys.

    What is neither ours nor RLlib's stays, for the parser to refuse.
    """
    draft = Draft(given, is_appo=is_appo)
    if not isinstance(draft.said_from_rllib, bool | None):
        draft.refuse(FROM_RLLIB, f"{FROM_RLLIB} must be true or false, not {given[FROM_RLLIB]!r}.")
    if draft.is_complete:
        draft.ignore(*(key for key, value in given.items() if _is_deprecated(value)))
    if isinstance(draft.values.get("multiagent"), Mapping):
        draft.values |= draft.values.pop("multiagent")
    _rename(draft)
    _flatten_model(draft)
    _rename(draft)
    conversions.one_stack(draft)
    converted = set(conversions.CONVERTED.split())
    for key in [key for key in draft.values if key not in ours and key not in converted]:
        _judge(draft, str(key))
    for convert in conversions.CONVERSIONS:
        convert(draft)
    meanings.convert(draft)
    _nest_model(draft)
    return draft


def _is_deprecated(value: Any) -> bool:
    return isinstance(value, int) and value == _DEPRECATED


def _rename(draft: Draft) -> None:
    for theirs, ours in table.RENAMED.items():
        if theirs not in draft.values:
            continue
        value = draft.values.pop(theirs)
        if value is None or (draft.is_complete and ours in draft.values):
            draft.ignored.append(theirs)
        elif draft.values.get(ours, value) != value:
            draft.refuse(theirs, f"{theirs} and {ours} are one setting, and differ. Give only one.")
        elif ours in conversions.CONVERTED.split():  # Its conversion says what becomes of it.
            draft.origins[ours] = theirs
            draft.values[ours] = value
        else:
            draft.put(ours, value, origin=theirs)


def _flatten_model(draft: Draft) -> None:
    """The new API stack has the model's settings in `model_config`, and does not read `model`."""
    newer = draft.values.get("model_config")
    if dataclasses.is_dataclass(newer) and not isinstance(newer, type):
        newer = dataclasses.asdict(newer)
    if isinstance(newer, Mapping):
        del draft.values["model_config"]
        if newer or (draft.is_complete and draft.values.get("enable_rl_module_and_learner")):
            older = draft.values.get("model")
            if isinstance(older, Mapping) and (older.get("use_lstm") or older.get("custom_model")):
                draft.cautions.append("model is left out, as on RLlib's new API stack.")
            draft.ignore("model")
            draft.values["model"] = newer
            draft.has_model_config = True
            draft.origins |= {f"model.{key}": f"model_config.{key}" for key in newer}
            draft.translated += ["model_config becomes model"] * bool(newer)
    elif "model_config" in draft.values:
        draft.refuse("model_config", f"model_config must be a dict, not {newer!r:.60}.")
    if isinstance(draft.values.get("model"), Mapping):
        draft.values |= {f"model.{k}": value for k, value in draft.values.pop("model").items()}


def _nest_model(draft: Draft) -> None:
    keys = [key for key in draft.values if str(key).startswith("model.")]
    if model := {key.removeprefix("model."): draft.values.pop(key) for key in keys}:
        draft.values["model"] = model


def _judge(draft: Draft, key: str) -> None:
    """Accept or refuse a setting that this trainer does not have."""
    value = draft.values.get(key)
    if row := unsupported_row(key):
        is_unset = value is None or _is_deprecated(value) or (not row.usual and not value)
        if is_unset or value in (*row.usual, {}) or _DEFAULT_CALLBACKS.search(str(value)):
            draft.ignore(key)
        else:
            draft.refuse(key, f"{key}: {value!r:.60} is not supported here. {row.instead}.")
    elif is_without_effect(key):
        draft.ignore(key)
    elif draft.is_complete:  # It is of another release of RLlib, and so no misspelling.
        if value and not _is_deprecated(value):
            draft.cautions.append(f"{key} is not known here, and is left out.")
        draft.ignore(key)


def unsupported_row(key: str) -> table.Unsupported | None:
    return next((row for row in table.UNSUPPORTED if _matches(key, row.keys)), None)


def is_without_effect(key: str) -> bool:
    return any(_matches(key, patterns) for patterns in table.WITHOUT_EFFECT.values())


def _matches(key: str, patterns: str) -> bool:
    return any(
        fnmatchcase(key, pattern) and key.startswith("model.") == pattern.startswith("model.")
        for pattern in patterns.split()
    )


def note(draft: Draft) -> str | None:
    """Return what a user should know of a translation, or None if there is nothing."""
    lines = list(draft.cautions)
    lines += [f"{text}." for text in draft.translated]
    if draft.is_complete:
        lines.append("The settings for RLlib's own machinery change nothing here.")
    elif draft.ignored:
        more = len(draft.ignored) - _MOST_NAMED
        named = ", ".join(draft.ignored[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
        lines.append(f"Without effect here: {named}.")
    if draft.is_from_rllib:
        lines.insert(0, "This config is RLlib's. What it leaves out takes this trainer's defaults.")
    return "\n  ".join(lines) or None


def translate_stop_key(key: str) -> str:
    """Return our name for one of RLlib's result keys, and any other key as it is."""
    for pattern, ours in table.STOP_KEYS.items():
        if key != "episode_reward_mean" and (match := re.fullmatch(pattern, key)):
            return match.expand(ours)
    return key
