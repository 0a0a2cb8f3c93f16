"""Loads the files in `recordings/`."""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "recordings"


def _untag(value):
    if "__ndarray__" in value:
        return np.array(value["__ndarray__"], value["dtype"]).reshape(value["shape"])
    if "__npscalar__" in value:
        return np.dtype(value["dtype"]).type(value["__npscalar__"])
    return tuple(value["__tuple__"]) if "__tuple__" in value else value


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text(), object_hook=_untag)


def results(name):
    return load(name)["payloads"]


def names(kind):
    return sorted(path.stem for path in FOLDER.glob("*.json") if load(path.stem)["kind"] == kind)


def flat(tree, prefix=""):
    """`{"a/b": leaf}`, as Tune addresses a result."""
    found = {}
    for key, value in tree.items():
        is_branch = isinstance(value, dict)
        found |= flat(value, f"{prefix}{key}/") if is_branch else {f"{prefix}{key}": value}
    return found
