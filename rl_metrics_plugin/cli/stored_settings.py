"""Decides what may be done with settings that come from a stored file, and not from the user.

Such a file may be a stranger's, so nothing that it names is imported without consent. It also holds
no secret, so the user has to give those again.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rl_metrics_plugin.cli.document import InputError
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.secrets import masked_paths
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.trainer.defaults import translated
from rl_metrics_plugin.trainer.envs.source import is_registered

_ENV_CONFIGS = ("env_config",), ("evaluation_config", "env_config")

_CLASS = re.compile(r"<class '(?!__main__)([\w.]+)\.(\w+)'>")  # As Tune writes one in params.json.


_CODE = re.compile(r"<.*>|functools\.partial\(.*", re.DOTALL)


class Permissions(NamedTuple):
    """What the command line says about stored settings."""

    allow_import: bool
    env_config: Mapping[str, Any]


def refuse_imports(
    stored: Mapping[str, Any], source: StoragePath, permissions: Permissions
) -> None:
    """Raise if using these settings would import and call code, unless that has been allowed."""
    if not permissions.allow_import and (wanted := list(_imports(stored))):
        raise InputError(
            f"{source} wants to import and call {' and '.join(wanted)}. That can run any code. If"
            " you trust it, pass --allow-import"
        )


def _imports(settings: Mapping[str, Any]) -> Iterator[str]:
    def call(name: Any, arguments: Any) -> str:
        return f"{name!s:.200}" + (f" with {arguments!s:.300}" if arguments else "")

    if "env" in settings and not is_registered(settings["env"]):
        yield f"the environment {call(settings['env'], settings.get('env_config'))}"
    if wrappers := settings.get("env_wrappers"):
        yield f"the wrappers {wrappers}"
    if settings.get("opponent") not in (None, "random"):
        yield f"the opponent {call(settings['opponent'], None)}"
    # A policy may have a model of its own, and a search may choose among several.
    for part in _parts([settings.get("model"), settings.get("policies")]):
        for key in ("custom_model", "custom_encoder") if isinstance(part, Mapping) else ():
            if part.get(key):
                module = call(part[key], part.get(f"{key}_config"))
                yield f"the {key.removeprefix('custom_')} {module}"


def merged(stored: Any, given: Any) -> Any:
    """Put `given` on top. A dict keeps the stored keys that the given one leaves out."""
    if not (isinstance(stored, Mapping) and isinstance(given, Mapping)):
        return given
    choices = stored.get("grid_search")
    if isinstance(choices, list):
        return {**stored, "grid_search": [merged(choice, given) for choice in choices]}
    choices = given.get("grid_search")
    if isinstance(choices, list):
        return {**given, "grid_search": [merged(stored, choice) for choice in choices]}
    return {**stored, **{key: merged(stored.get(key), value) for key, value in given.items()}}


def with_secrets(settings: Mapping[str, Any], source: StoragePath, permissions: Permissions) -> Any:
    """Fill in the masked values from `--env-config`, or raise and ask for those that it lacks."""
    filled = dict(settings)
    missing: dict[Any, Any] = {}
    elsewhere = []
    for path in masked_paths(settings):
        within = next((each for each in _ENV_CONFIGS if path[: len(each)] == each), None)
        if within is None:
            elsewhere.append(".".join(map(str, path)))
            continue
        *above, key = path[len(within) :] or ("",)
        holder = mapping_at(permissions.env_config, *above)
        if key in holder:
            filled = merged(filled, _nested(path, holder[key]))
        else:
            missing = merged(missing, _nested((*above, key), "..."))
    if missing:
        example = str(missing).replace("'", "")
        raise InputError(
            f"{source} does not store the secrets of its env_config. Give them with --env-config"
            f" '{example}'"
        )
    if elsewhere:
        raise InputError(
            f"{source} does not store the secrets in {', '.join(elsewhere)}. Give that setting"
            " again, with --config to train, or with --env or --custom-model and a function of"
            " your own that knows them"
        )
    return filled


def _nested(path: tuple[Any, ...], value: Any) -> Any:
    return {path[0]: _nested(path[1:], value)} if path else value


def refuse_imports_in_grid(
    stored: dict[str, Any], source: StoragePath, permissions: Permissions
) -> None:
    """Do what `refuse_imports` does, for settings that may have a grid, or RLlib's spellings."""
    from ray.tune.search.variant_generator import generate_variants  # `evaluate` needs no Ray.

    if any(isinstance(part, Mapping) and part.keys() == {"eval"} for part in _parts(stored)):
        raise InputError(f"{source} has an eval among its settings, which Tune would run")
    for _, variant in generate_variants(stored):
        refuse_imports(translated(variant).values, source, permissions)


def _parts(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(part)


def usable(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Split stored settings into those that can be used again, and the names of the others."""
    restored = {key: _with_import_paths(value) for key, value in settings.items()}
    lost = [key for key, value in restored.items() if _holds_code(value)]
    return {key: value for key, value in restored.items() if key not in lost}, lost


def _with_import_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_import_paths(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_with_import_paths, value))
    match = isinstance(value, str) and _CLASS.fullmatch(value)
    return f"{match[1]}:{match[2]}" if match else value


def _holds_code(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_code, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_CODE.fullmatch(value))
