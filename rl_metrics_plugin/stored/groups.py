"""Groups the runs that are known to differ only by their seed, and names each group."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rl_metrics_plugin.common.display import as_settings, without_addresses
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.common.validation import spelling_hint
from rl_metrics_plugin.stored.configs import ALGORITHM, ENV, Settings, algorithm_of, env_in
from rl_metrics_plugin.stored.discover import ExperimentRecord, record_if_readable
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.stored.table import RunTable

# What shows that a group's runs are of one config.
Evidence = Literal["config", "name", "logged settings", "user", "nothing"]

RUN = "run"

_SEED = re.compile(r"(.*[/_])?seed")
# Settings that differ from run to run, or say how it is stored, and change nothing in its training.
_INCIDENTAL = re.compile(
    r"(.*/)?(__\w+__|trial_\w+|(run|exp|experiment|full_experiment|study)_(id|name)|"
    r"(log|output|save|results|train)_?(dir|path|folder)|keep_best_checkpoint|tensorboard_log)"
)
_INCIDENTAL_ELSEWHERE = re.compile(
    r"(.*/)?(wandb_\w+|hf_entity|track|capture_video|(save|upload)_model|verbose|uuid|device|"
    r"cuda|resume|load_(run|checkpoint)|base_port|force|command_line|git_\w+|experiment|directory)|(cli_args|logger\w*)(/.*)?"
)
_COUNT = re.compile(r"[-_]?\d+$")
_MOST_SETTINGS = 4  # In a name.


@dataclass(eq=False)
class Group:
    """The seeds of one config. `settings` are those in which the groups differ."""

    name: str
    settings: Settings
    runs: list[RunTable]
    evidence: Evidence


def seed_of(run: RunTable) -> Any:
    seeds = _seeds_of(run)
    return seeds.get("seed", next(iter(seeds.values()), None))


def _seeds_of(run: RunTable) -> Settings:
    """Unity and the zoo write -1 for none."""
    config = run.config.items()
    return {key: seed for key, seed in config if _SEED.fullmatch(key) and seed not in (None, -1)}


def repeat_key(run: RunTable) -> Hashable | None:
    """Return what is equal for runs of one config with the same seeds, or None without a seed."""
    seeds = _seeds_of(run)
    return _key_of({**_settings_of(run, None), **seeds}) if seeds else None


def group_runs(runs: Sequence[RunTable], by: Sequence[str] = ()) -> list[Group]:
    """`by` names the settings that make a group, if the user has. Environments always do."""
    record_in = functools.cache(record_if_readable)
    settings = {
        run: _settings_of(run, record_in(run.trial.folder.resolve().parent)) for run in runs
    }
    groups = _as_told(settings, by) if by else _on_evidence(settings)
    _name(groups)
    return groups


def _grouped(settings: dict[RunTable, Settings], evidence: Evidence) -> list[Group]:
    groups: dict[Hashable, Group] = {}
    for run, own in settings.items():
        group = groups.setdefault((_key_of(own), run.axis), Group("", own, [], evidence))
        group.runs.append(run)
    return list(groups.values())


def _key_of(settings: Settings) -> str:
    return without_addresses(repr(sorted(settings.items())))


def _on_evidence(settings: dict[RunTable, Settings]) -> list[Group]:
    def known_from(*sources: str) -> dict[RunTable, Settings]:
        return {r: own for r, own in settings.items() if r.stored_config.known_from in sources}

    groups = _grouped(known_from("results", "file"), "config")
    unknown = known_from("nothing")
    named = {
        run: own if "lr" in own else {**run.logged_settings, **own}
        for run, own in known_from("name").items()
    }
    for group in _grouped(named, "name"):
        seeds = [repr(seed) for seed in map(seed_of, group.runs) if seed is not None]
        if len(set(seeds)) == len(seeds):
            groups.append(group)
        else:  # Whoever runs a seed again has most likely changed something.
            unknown |= {run: settings[run] for run in group.runs}

    siblings: dict[tuple[str, str], dict[RunTable, Settings]] = defaultdict(dict)
    for run, own in unknown.items():
        stem = _COUNT.sub("", run.name)
        siblings[stem, run.library][run] = {**own, RUN: stem, **run.logged_settings}
    for family in siblings.values():
        candidates = _grouped(family, "logged settings")
        if not _is_a_sweep(candidates):
            alone = {run: {**unknown[run], RUN: run.name} for run in family}
            candidates = _grouped(alone, "nothing")
        groups += candidates
    order = {run: number for number, run in enumerate(settings)}
    return sorted(groups, key=lambda group: order[group.runs[0]])


def _is_a_sweep(groups: list[Group]) -> bool:
    """Whether the logged settings split runs of one length into sets of equal size."""
    sizes = {len(group.runs) for group in groups}
    runs = [run for group in groups for run in group.runs]
    is_even = len(sizes) == 1 and len({tuple(run.steps[-1:]) for run in runs}) == 1
    are_known = all(run.logged_settings and seed_of(run) is None for run in runs)
    return len(groups) > 1 and is_even and sizes != {1} and are_known


def _as_told(settings: dict[RunTable, Settings], by: Sequence[str]) -> list[Group]:
    known = {
        run: {
            "folder": run.trial.folder.resolve().parent.path,
            "name": _COUNT.sub("", run.name),
            **run.logged_settings,
            **run.config,
            **own,
        }
        for run, own in settings.items()
    }
    keys = {key for each in known.values() for key in each}
    chosen = [ENV]
    for name in by:
        fitting = [name] if name in keys else sorted(k for k in keys if k.endswith(f"/{name}"))
        if not fitting:
            hint = spelling_hint(name, keys | {key.rpartition("/")[2] for key in keys})
            raise StoredError(f"--group-by {name}: no run has such a setting.{hint}")
        chosen += fitting
    told = {run: {key: each[key] for key in chosen if key in each} for run, each in known.items()}
    for run, own in told.items():
        if own.keys().isdisjoint(chosen[1:]):
            own[RUN] = run.name
    groups = _grouped(told, "user")
    folders = [group.settings["folder"] for group in groups if "folder" in group.settings]
    if len({StoragePath(each).name for each in folders}) == len(set(folders)):
        for group in (group for group in groups if "folder" in group.settings):
            group.settings["folder"] = StoragePath(group.settings["folder"]).name
    return groups


def _name(groups: list[Group]) -> None:
    keys = {key: None for group in groups for key in group.settings}
    differing = [key for key in keys if len({_shown(group, key) for group in groups}) > 1]
    usual = [key for key in (ALGORITHM, ENV, RUN) if key in keys]
    named = _enough_to_tell_apart(groups, differing) or usual
    names: Counter[str] = Counter()
    for group in groups:
        shown = {key: group.settings[key] for key in named if key in group.settings}
        if group.evidence == "nothing":
            group.name = group.runs[0].name
        elif _is_of_unknown_algorithm(group, groups):
            group.name = ("the config of " if group.runs[1:] else "") + group.runs[0].name
        else:
            group.name = as_settings(shown) or ("default" if len(groups) > 1 else "all runs")
        names[group.name] += 1  # Long values are cut short, and may then look the same.
        if names[group.name] > 1:
            group.name += f" ({names[group.name]})"
    for group in groups:
        group.settings = {key: group.settings[key] for key in differing if key in group.settings}


def _is_of_unknown_algorithm(group: Group, groups: list[Group]) -> bool:
    """Configs that each have settings which the other lacks are no sweep over those they share."""
    own = {key.partition("/")[0] for key in group.settings}
    others = (
        {key.partition("/")[0] for key in each.settings}
        for each in groups
        if each.evidence == "config"
    )
    is_unnamed = group.evidence == "config" and ALGORITHM not in group.settings
    return is_unnamed and any(own - theirs and theirs - own for theirs in others)


def _shown(group: Group, key: str) -> str:
    return without_addresses(repr(group.settings.get(key, ...)))


def _enough_to_tell_apart(groups: list[Group], differing: list[str]) -> list[str]:
    """Runs of two libraries differ in nearly all settings, which would make no readable name."""
    if len(differing) <= _MOST_SETTINGS:
        return differing
    shown = {key: [_shown(group, key) for group in groups] for key in differing}

    def kinds(keys: list[str]) -> int:
        return len(set(zip(*(shown[key] for key in keys), strict=True)))

    chosen = [key for key in (ALGORITHM, ENV, RUN) if key in differing]
    while kinds(chosen) < kinds(differing):
        chosen.append(max(differing, key=lambda key: kinds([*chosen, key])))
    return chosen


def _settings_of(run: RunTable, record: ExperimentRecord | None) -> Settings:
    is_foreign = run.stored_config.known_from == "file"
    settings = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in run.config.items()
        if not _SEED.fullmatch(key) and not _INCIDENTAL.fullmatch(key)
        if not (is_foreign and _INCIDENTAL_ELSEWHERE.fullmatch(key))
    }
    if key := env_in(settings):
        settings[ENV] = settings.pop(key)
    if record and run.trial.folder.resolve().name in record.trials:
        own = {key: value for key, value in settings.items() if key not in record.earlier_settings}
        return {**own, ALGORITHM: f"bundled {record.run}"}
    algorithm = algorithm_of(run.trial) or run.library
    return {ALGORITHM: algorithm, **settings} if algorithm else settings
