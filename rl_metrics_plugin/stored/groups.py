"""Groups the runs that differ only by their seed, and names each group."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_metrics_plugin.common.display import as_settings, without_addresses
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.stored.discover import ExperimentRecord, stored_trials
from rl_metrics_plugin.stored.table import RunTable

ENV = "env"

_SEED = re.compile(r"(.*[/_])?seed")
# Settings that differ from run to run, or say how it is stored, and change nothing in its training.
_INCIDENTAL = re.compile(
    r"(.*/)?(__\w+__|trial_\w+|(run|exp|experiment)_(id|name)|"
    r"(log|output|save)_?(dir|path)|keep_best_checkpoint)"
)
_TUNES_FOLDER = re.compile(r"(?:rl_metrics_)?([^_]+)_(?:.*_)?[0-9a-f]{5,8}_\d+_.*")
_CLEANRLS_FOLDER = re.compile(r"(.*/)?(?P<env>.+)__(?P<name>.+)__(?P<seed>\d+)__\d{9,}")
# A seed in a folder's name: `seed3`, a number alone, or a count as in Stable-Baselines3's `PPO_3`.
_SEED_IN_NAME = re.compile(
    r"[-_,./]?seed[-_=]?(\d+)|/(\d+)(?=/|$)|(?:(?<=[A-Z][A-Z0-9][A-Z0-9])|(?<=run))[-_]?(\d+)$"
)
_MOST_SETTINGS = 4  # In a name.


@dataclass(eq=False)
class Group:
    """The seeds of one config. `settings` are those in which the groups differ."""

    name: str
    settings: dict[str, Any]
    runs: list[RunTable]


def seed_of(run: RunTable) -> Any:
    seeds = [v for key, v in run.config.items() if _SEED.fullmatch(key) and v is not None]
    if seeds or run.config:
        own = run.config.get("seed")
        return next(iter(seeds), None) if own is None else own
    if cleanrl := _CLEANRLS_FOLDER.fullmatch(run.name):
        return int(cleanrl["seed"])
    found = _SEED_IN_NAME.search(run.name)
    return found and int(found[found.lastindex or 0])


def group_runs(runs: Sequence[RunTable]) -> list[Group]:
    """Group runs by their configs, or by their folders' names if they have stored none."""
    by_config: dict[str, Group] = {}
    record_in = functools.cache(_record_in)
    for run in runs:
        settings = _settings_of(run, record_in(run.trial.folder.resolve().parent))
        key = without_addresses(repr(sorted(settings.items())))
        by_config.setdefault(key, Group("", settings, [])).runs.append(run)
    groups = list(by_config.values())
    keys = {key: None for group in groups for key in group.settings}
    differing = [key for key in keys if len({_shown(group, key) for group in groups}) > 1]
    named = _enough_to_tell_apart(groups, differing) or [
        k for k in ("algorithm", ENV, "run") if k in keys
    ]
    names: Counter[str] = Counter()
    for group in groups:
        shown = {key: group.settings[key] for key in named if key in group.settings}
        group.name = as_settings(shown) or ("default" if len(groups) > 1 else "all runs")
        names[group.name] += 1  # Long values are cut short, and may then look the same.
        if names[group.name] > 1:
            group.name += f" ({names[group.name]})"
        group.settings = {key: group.settings[key] for key in differing if key in group.settings}
    return groups


def _shown(group: Group, key: str) -> str:
    return without_addresses(repr(group.settings.get(key, ...)))


def _enough_to_tell_apart(groups: list[Group], differing: list[str]) -> list[str]:
    """Runs of two libraries differ in nearly all settings, which would make no readable name."""
    if len(differing) <= _MOST_SETTINGS:
        return differing

    def kinds(keys: list[str]) -> int:
        return len({tuple(_shown(group, key) for key in keys) for group in groups})

    chosen = [key for key in ("algorithm", ENV, "run") if key in differing]
    while kinds(chosen) < len(groups):
        chosen.append(max(differing, key=lambda key: kinds([*chosen, key])))
    return chosen


def _record_in(experiment: StoragePath) -> ExperimentRecord | None:
    with suppress(OSError, ValueError):
        return ExperimentRecord.read(experiment)
    return None


def _settings_of(run: RunTable, record: ExperimentRecord | None) -> dict[str, Any]:
    settings = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in run.config.items()
        if not _SEED.fullmatch(key) and not _INCIDENTAL.fullmatch(key)
    }
    for alias in ("env_id", "env_name", "environment"):
        if alias in settings and ENV not in settings:
            settings[ENV] = settings.pop(alias)
    folder = run.trial.folder.resolve()
    if record and folder.name in record.trials:
        own = {key: value for key, value in settings.items() if key not in record.earlier_settings}
        return {**own, "algorithm": f"bundled {record.run}"}
    by_folder = _TUNES_FOLDER.fullmatch(folder.name)
    # Two algorithms may well have the same config.
    recorded = stored_trials(folder.parent).get(folder.name, {}).get("trainable_name")
    if trainable := recorded or (by_folder and by_folder[1]):
        is_ours = trainable.startswith("rl_metrics_") or folder.name.startswith("rl_metrics_")
        return {
            "algorithm": ("bundled " if is_ours else "") + trainable.removeprefix("rl_metrics_"),
            **settings,
        }
    if run.config:
        return settings
    if cleanrl := _CLEANRLS_FOLDER.fullmatch(run.name):
        return {"run": cleanrl["name"], ENV: cleanrl[ENV]}
    return {"run": _SEED_IN_NAME.sub("", run.name).strip("/") or "runs"}
