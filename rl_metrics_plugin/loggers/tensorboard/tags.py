"""Gives each key of a result a TensorBoard tag of its own, and each tag one kind."""

import functools
import itertools
import re
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import KeyPath

from .summaries import encodable

STOCK_PREFIX = "ray/tune/"
SCALAR, HISTOGRAM, IMAGE, TEXT = "scalar", "histogram", "image", "text"
MAX_TAGS = 100_000

_REPLACED_BY_TENSORBOARDX = re.compile(r"[^-/\w.]")
_KINDS = {"simple_value": SCALAR, "histo": HISTOGRAM, "image": IMAGE}


class Tag(NamedTuple):
    """Holds a tag's name, and the key that owns the name."""

    name: str
    # Empty if the name spells out the key. Otherwise the key, which is stored with each value in
    # the otherwise unused field `node_name`, so that a restored run hands out the same names.
    owner: str


class Tags:
    """Assigns the tags on one x-axis. With `STOCK_PREFIX`, they are spelled as by Tune's logger."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._owners: dict[str, tuple[str, str]] = {}
        self._tags: dict[tuple[KeyPath, str], Tag] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._owners

    def remember(self, value: Any) -> None:
        """Take over the tag of a `Summary.Value` that was written earlier."""
        kind = _KINDS.get(value.WhichOneof("value")) or value.metadata.plugin_data.plugin_name
        self._owners.setdefault(value.tag, (value.node_name, kind))

    def known(self, path: KeyPath, kind: str) -> Tag | None:
        """Return the tag that was already assigned to this key and kind, or None."""
        return self._tags.get((path, kind))

    def is_plain(self, path: KeyPath) -> bool:
        """Return whether the tag spells out `path` exactly. Such keys get their names first."""
        return _is_plain(self._prefix, path)

    def assign(self, path: KeyPath, kind: str) -> Tag | None:
        """Return the tag for a key and kind, or None if a new tag would exceed `MAX_TAGS`.

        A name that another key or kind has taken gets a suffix.
        """
        if known := self.known(path, kind):
            return known
        if len(self._tags) >= MAX_TAGS:
            return None
        name, key = self._prefix + _spell(self._prefix, path), ascii(path)
        first = Tag(name, "" if self.is_plain(path) else key)
        other_kind = self._owners.get(name, (None, kind))[1] != kind
        suffixes = itertools.chain([kind] if other_kind else [], itertools.count(2))
        for tag in itertools.chain([first], (Tag(f"{name}_{s}", key) for s in suffixes)):
            if self._owners.setdefault(tag.name, (tag.owner, kind)) == (tag.owner, kind):
                break
        self._tags[path, kind] = tag
        return tag


def _spell(prefix: str, path: KeyPath) -> str:
    """Join `path` into a name. With a prefix, replace the characters that tensorboardX would."""
    name = "/".join(map(str, path))
    return _REPLACED_BY_TENSORBOARDX.sub("_", name) if prefix else encodable(name)


@functools.lru_cache(maxsize=4096)
def _is_plain(prefix: str, path: KeyPath) -> bool:
    return tuple(_spell(prefix, path).split("/")) == path
