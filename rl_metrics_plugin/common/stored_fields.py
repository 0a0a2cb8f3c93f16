"""Keeps the names in stored files independent of the names in the code."""

from collections.abc import Mapping
from typing import Any


class StoredFields:
    """A table of the fields that a file stores for one class, and the attribute behind each.

    `names` lists the fields, in their stored order. A field is read from the attribute of the same
    name, unless a keyword names another one. So after renaming the attribute `steps` to
    `sampled_steps`, add `steps="sampled_steps"`, and old and new files stay alike.
    """

    def __init__(self, names: str, **attributes: str) -> None:
        self.attributes = {name: attributes.get(name, name) for name in names.split()}

    def write(self, instance: object) -> dict[str, Any]:
        """Return the values of `instance` under their stored names."""
        return {name: getattr(instance, attribute) for name, attribute in self.attributes.items()}

    def read(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return stored values under the names of their attributes, for the class's constructor."""
        return {self.attributes[name]: stored[name] for name in stored if name in self.attributes}
