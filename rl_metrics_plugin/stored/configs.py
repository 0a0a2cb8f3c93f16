"""Reads a run's config from wherever its library has put it."""

import ast
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import yaml
from google.protobuf.message import DecodeError

from rl_metrics_plugin.common.nested import flatten, mapping_at
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.run_folder import CONFIG
from rl_metrics_plugin.loggers.tensorboard.event_file import DamagedRecordError, read_records
from rl_metrics_plugin.stored.discover import PARAMS, StoredTrial, stored_trials
from rl_metrics_plugin.stored.layouts import MONITOR, ZOOS_ARGUMENTS, is_event_file
from rl_metrics_plugin.stored.readers.other_files import monitored_env
from rl_metrics_plugin.stored.readers.text_files import MAX_LINE, StoredError, from_text

Settings = dict[str, Any]

ALGORITHM = "algorithm"
ENV = "env"

_ENV_KEYS = ("env_id", "env_name", "environment")
_ALIASES = {
    ALGORITHM: ("algo", "algo_name", "trainer_type", "train/params/algo/name", "exp_name"),
    ENV: (*_ENV_KEYS, "task", "task/name"),
}
_LARGEST_YAML = 2**20
_FIRST_EVENTS = 50
_DATE = r"\d{4}-\d\d-\d\d_\d\d-\d\d"
_TUNES_FOLDER = re.compile(
    rf"(?P<trainable>.+?)_(?P<experiment>[0-9a-f]{{5}})_\d{{5}}_\d+(_(?P<settings>.*?=.*))?_{_DATE}.*"
)
_TUNES_TRAINABLE = re.compile(rf"(rl_metrics_)?([^_]+)_(.*_)?([0-9a-f]{{5,8}}_\d+_.*|{_DATE}.*)")
_CLEANRLS_FOLDER = re.compile(r"(?P<env>.+)__(?P<algorithm>.+)__(?P<seed>\d+)__\d{9,}")
_TIANSHOUS_FOLDER = re.compile(r".*/(?P<env>[^/]+)/(?P<algorithm>[^/]+)/(?P<seed>\d+)/\d{6}-\d{6}")
_ENV_ID = re.compile(r"(?<![A-Za-z0-9-])[A-Z][A-Za-z0-9-]*-v\d+")
_TIME_IN_NAME = re.compile(r"[-_/]?(20\d\d-?\d\d-?\d\d[-_T][-_:\d]{4,}|\b\d{6}-\d{6}|1\d{9})")
_SEED_IN_NAME = re.compile(r"(?:^|[-_,./])(?:seed[-_=]?|(?<=_)s)(\d+)(?![^-_,./])", re.IGNORECASE)


class StoredConfig(NamedTuple):
    """`known_from` says how far equal settings are evidence that two runs are of one config."""

    settings: Settings  # Nested, and without secrets.
    known_from: Literal["results", "file", "name", "nothing"]
    remarks: tuple[str, ...] = ()

    @property
    def for_checks(self) -> Settings:
        """Only Tune's config and ours have the names and exact values that the checks expect."""
        return self.settings if self.known_from == "results" else {}


def read_config(trial: StoredTrial) -> StoredConfig:
    remarks: list[str] = []

    def read(file: StoragePath) -> Settings:
        try:
            return _read_file(file) if file.is_file() else {}
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            cause = " ".join(f"{getattr(error, 'problem', error)!s:.100}".split())
            remarks.append(f"{file} cannot be read ({cause}), so the run's config is not known.")
            return {}

    folder = trial.folder.resolve()
    if settings := read(folder / PARAMS) or read(folder / CONFIG):
        return StoredConfig(masked(settings), "results", tuple(remarks))
    settings = _from_events(trial) or next(filter(None, _from_files(folder, read)), {})
    env = _env_from_elsewhere(trial)
    if settings and not remarks:
        return StoredConfig(masked({**env, **_with_usual_names(settings)}), "file")
    if (named := _from_name(trial, is_empty=(folder / PARAMS).is_file())) and not remarks:
        return StoredConfig(masked({**env, **named}), "name")
    return StoredConfig(env, "nothing", tuple(remarks))


def algorithm_of(trial: StoredTrial) -> str | None:
    """Return Tune's name for a trial's trainable. Two algorithms may well have the same config."""
    folder = trial.folder.resolve()
    by_folder = _TUNES_TRAINABLE.fullmatch(folder.name)
    recorded = stored_trials(folder.parent).get(folder.name, {}).get("trainable_name")
    trainable: str | None = recorded or (by_folder[2] if by_folder else None)
    if trainable and "rl_metrics_" in (trainable[:11], folder.name[:11]):
        return f"bundled {trainable.removeprefix('rl_metrics_')}"
    return trainable


def env_in(config: Mapping[str, Any]) -> str | None:
    """Return the key under which a flat config names its environment."""
    return next((key for key in (ENV, *_ENV_KEYS) if config.get(key) is not None), None)


def _with_usual_names(settings: Settings) -> Settings:
    flat = flatten(settings)
    for name, aliases in _ALIASES.items():
        alias = next((each for each in aliases if isinstance(flat.get(each), str)), None)
        if alias and not isinstance(flat.get(name), str):
            flat[name] = flat.pop(alias)
    return flat


class _PlainLoader(yaml.SafeLoader):
    """Reads a tagged object as the data in it, and runs nothing."""

    def construct_tagged(self, suffix: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return suffix

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias of a collection stays a name, since a few of them can stand for billions."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent) and not isinstance(node, yaml.ScalarNode):
            is_merged = getattr(index, "tag", "").endswith(":merge")
            return (
                node if is_merged else yaml.ScalarNode("tag:yaml.org,2002:str", f"*{event.anchor}")
            )
        return node


_PlainLoader.add_multi_constructor("", _PlainLoader.construct_tagged)


def _read_file(file: StoragePath) -> Settings:
    is_json = file.name.endswith(".json")
    if file.size() > (limit := MAX_LINE if is_json else _LARGEST_YAML):
        raise ValueError(f"it has more than {limit:,} bytes")
    if is_json:
        return dict(mapping_at(json.loads(file.read_bytes())))
    data = yaml.load(file.read_bytes(), _PlainLoader)
    if isinstance(data, list) and len(data) == 1:  # An `OrderedDict` is one list of pairs.
        with suppress(TypeError):
            data = dict(data[0])
    plain: Settings = json.loads(json.dumps(dict(mapping_at(data)), default=str, skipkeys=True))
    return plain


def _from_files(folder: StoragePath, read: Callable[[StoragePath], Settings]) -> Iterator[Settings]:
    """Yield what the files of each library hold, or {} where there are none."""
    inner = [folder / name for name, is_dir in folder.entries().items() if is_dir]
    # The zoo's files lie in a folder that is named by the environment.
    for place in (*inner, folder, folder.parent):
        if arguments := read(place / ZOOS_ARGUMENTS):
            settings = read(place / "config.yml")
            # `config.yml` has the overrides worked in.
            yield {**arguments, **({"hyperparams": None} if settings else {}), **settings}

    unity = read(folder.parent / "configuration.yaml")
    if behaviour := mapping_at(unity, "behaviors", folder.name) or mapping_at(
        unity, "default_settings"
    ):
        others = {
            key: part for key, part in unity.items() if key not in ("behaviors", "default_settings")
        }
        yield {**others, **behaviour, ENV: folder.name}

    if agent := read(folder / "params/agent.yaml"):  # Isaac Lab's.
        task = folder.parent.name  # Its runs lie in a folder for each task.
        yield {ENV: task, **agent, "env_config": read(folder / "params/env.yaml")}

    # Sample Factory's with several policies lies two folders up. The others are beside the log.
    is_of_policy = folder.parent.name == ".summary"
    place = folder.parent.parent if is_of_policy else folder
    for name in ("config.json", "cfg.json", "config.yaml"):
        settings = read(place / name)
        if settings and "architectures" not in settings:  # That would be a language model's.
            yield {**settings, "policy": folder.name} if is_of_policy else settings


def _from_events(trial: StoredTrial) -> Settings:
    """CleanRL and Tianshou begin an event file with their arguments as text."""
    for path in reversed([file for file in trial.files if is_event_file(file.name)]):
        with suppress(OSError, DamagedRecordError, DecodeError), path.open() as file:
            for event in itertools.islice(read_records(file), _FIRST_EVENTS):
                for value in event.summary.value:
                    parse = _TEXTS.get(value.tag.removesuffix("/text_summary"))
                    if parse and value.tensor.string_val:
                        return parse(value.tensor.string_val[0].decode(errors="replace"))
    return {}


def _from_markdown(text: str) -> Settings:
    rows = (line.strip().removeprefix("|").removesuffix("|") for line in text.splitlines()[2:])
    pairs = (row.partition("|") for row in rows)
    return {name.strip(): from_text(value.strip()) for name, bar, value in pairs if bar}


def _from_namespace(text: str) -> Settings:
    def value_of(node: ast.expr) -> Any:
        return node.value if isinstance(node, ast.Constant) else from_text(ast.unparse(node))

    with suppress(SyntaxError, ValueError, RecursionError, MemoryError, AttributeError):
        call: Any = ast.parse(re.sub("<[^<>]*>", "None", text[:_LARGEST_YAML]), mode="eval").body
        plain = json.dumps({each.arg: value_of(each.value) for each in call.keywords}, default=str)
        return dict(json.loads(plain))
    return {}


_TEXTS = {"hyperparameters": _from_markdown, "args": _from_namespace}


def _env_from_elsewhere(trial: StoredTrial) -> Settings:
    """Return the environment that a Monitor has recorded, or whose id is in the run's name."""
    with suppress(OSError, StoredError):
        beside = (trial.folder / name for name in trial.folder.entries())
        for file in (each for each in (*trial.files, *beside) if MONITOR.fullmatch(each.name)):
            if env := monitored_env(file):
                return {ENV: env}
    ids = set(_ENV_ID.findall(trial.name))
    return {ENV: ids.pop()} if len(ids) == 1 else {}


def _from_name(trial: StoredTrial, *, is_empty: bool) -> Settings:
    """Return what a run's folder tells, if it shows which runs differ only by their seeds.

    `is_empty` says that Tune has stored a config with nothing in it.
    """
    folder = trial.folder.resolve()
    if match := _TUNES_FOLDER.fullmatch(folder.name):
        pairs = re.findall(r"([^,=]+)=(.*?)(?:,(?=[^,=]+=)|$)", match["settings"] or "")
        settings = {name: from_text(value) for name, value in pairs}
        # Tune cuts a long name short, and rounds to four decimals.
        is_lossy = len(folder.name) >= 130 or "0.0000" in dict(pairs).values()
        env = match["trainable"].removeprefix("rl_metrics_").partition("_")[2]
        named = {ENV: env} if env and re.search(r"-v\d+$", env) else {}
        experiment = {"trainable": match["trainable"], "experiment": match["experiment"]}
        return {} if is_lossy and not is_empty else {**named, **experiment, **settings}
    if match := _CLEANRLS_FOLDER.fullmatch(folder.name) or _TIANSHOUS_FOLDER.fullmatch(folder.path):
        return {**match.groupdict(), "seed": int(match["seed"])}
    if match := _SEED_IN_NAME.search(trial.name):
        rest = _TIME_IN_NAME.sub("", _SEED_IN_NAME.sub("", trial.name, count=1)).strip("-_,./")
        return {"run": rest or "runs", "seed": int(match[1])}
    return {}
