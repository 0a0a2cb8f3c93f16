"""Reads YAML, and remembers each key's line so that errors can name the place."""

import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32

# YAML takes these for letters. They come with text that is copied from a web page or a chat.
_ODD_SPACE = re.compile(r"[\xa0\u2000-\u200b\u202f\u205f\u3000]")

Keys = tuple[str, ...]


class InputError(Exception):
    """Signals that the user's input cannot be used. Each argument is a problem, with its place."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class _Loader(yaml.SafeLoader):
    """Reads `5e-4` as a float. YAML 1.1 needs a dot and a sign, and would read it as text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


@dataclass(frozen=True)
class Document:
    """Holds parsed experiments, and the line or command-line option that each key came from."""

    data: Any
    places: dict[Keys, str] = field(default_factory=dict)
    folder: Path = Path()  # Where to look for a module that an `env` names.

    @classmethod
    def from_file(cls, path: Path) -> "Document":
        """Read an experiment file, or raise `InputError`."""
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        if len(text) > MAX_BYTES:
            raise InputError(f"{path}: over {MAX_BYTES:,} bytes, so it is no experiment file")
        data, lines = _load(text, str(path))
        places = {keys: f"{path}:{line}" for keys, line in lines.items()}
        return cls(data, {(): str(path), **places}, path.parent)

    @classmethod
    def from_options(
        cls, *, run: str, env: str, config: str | None, stop: str | None, name: str | None = None
    ) -> "Document":
        """Build one experiment from command-line options. `config` and `stop` are YAML."""
        name = name or re.sub(r"[^\w.-]", "_", f"{run}_{env}")
        experiment = {"run": run, "env": env}
        for key, text in (("config", config), ("stop", stop)):
            if text is not None:
                experiment[key] = _load(text.encode(errors="replace"), f"--{key}")[0]
        places: dict[Keys, str] = {
            (name, key): f"--{key}" for key in ("run", "env", "config", "stop")
        }
        return cls({name: experiment}, {(): "train", **places})

    def error(self, keys: Keys, problem: str) -> InputError:
        """Return an error that names the place of `keys`, or of their nearest known parent."""
        while keys not in self.places:
            keys = keys[:-1]
        return InputError(f"{self.places[keys]}: {problem}")


def read_mapping(text: str | None, option: str) -> dict[Any, Any]:
    """Read the YAML that was given for a command-line option."""
    value = _load((text or "{}").encode(errors="replace"), option)[0]
    if not isinstance(value, dict):
        raise InputError(f"{option} must be a mapping, such as '{{key: value}}', not {text!r}")
    return value


def _load(text: bytes, source: str) -> tuple[Any, dict[Keys, int]]:
    """Parse YAML, and return its data and the line of each key.

    The text is passed as bytes, so that PyYAML tells UTF-8 from UTF-16 and skips a byte order mark.
    """
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        lines = _key_lines(root, source)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        for line, content in enumerate(text.decode(errors="ignore").split("\n"), 1):
            if space := _ODD_SPACE.search(content.partition("#")[0]):
                raise _odd_space_error(space[0], source, line) from None
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{source}:{mark.line + 1 if mark else 1}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise InputError(f"{source}:{line}: {error.reason}. Save the file as UTF-8") from None
    except (ValueError, KeyError, AttributeError, RecursionError) as error:  # As for `!!bool 7`.
        raise InputError(f"{source}: a value cannot be read: {error}") from None


def _key_lines(root: yaml.Node, source: str) -> dict[Keys, int]:
    """Return the line number of each key.

    Refuse endless aliases, and a repeated key, of which YAML would silently keep the last.
    """
    lines: dict[Keys, int] = {}
    pending: list[tuple[Keys, yaml.Node]] = [((), root)]
    for _ in range(MAX_VALUES):
        if not pending:
            return lines
        keys, node = pending.pop()
        if len(keys) > MAX_DEPTH:
            break
        if isinstance(node, yaml.ScalarNode):
            _refuse_odd_space(node, source, is_key=False)
        elif isinstance(node, yaml.SequenceNode):
            pending += [((*keys, str(index)), item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise InputError(
                        f"{source}:{line}: a key must be a name, not a list or a mapping"
                    )
                _refuse_odd_space(key, source, is_key=True)
                here = (*keys, key.value)
                if here in lines:
                    raise InputError(f"{source}:{line}: {key.value} is also on line {lines[here]}")
                lines[here] = line
                pending.append((here, value))
    raise InputError(f"{source}: over {MAX_VALUES:,} values or {MAX_DEPTH} levels")


def _refuse_odd_space(node: yaml.ScalarNode, source: str, *, is_key: bool) -> None:
    """Refuse such a space in an unquoted key or value, unless it stands between a value's words."""
    for space in () if node.style else _ODD_SPACE.finditer(node.value):
        before = node.value[: space.start()]
        after = node.value[space.end() :]
        is_in_syntax = not before or not after or before[-1] in ":-,0123456789" or after[0] == "#"
        if is_key or is_in_syntax:
            raise _odd_space_error(space[0], source, node.start_mark.line + 1)


def _odd_space_error(space: str, source: str, line: int) -> InputError:
    name = "non-breaking space" if space == "\xa0" else unicodedata.name(space).lower()
    return InputError(
        f"{source}:{line}: it has a {name} (U+{ord(space):04X}). Use an ordinary space"
    )
