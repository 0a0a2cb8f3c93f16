"""A config on its way from RLlib's settings to ours."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from ..settings import ConfigError


class Draft:
    """Holds the settings under flat keys such as `model.dim`, and a record of what has changed."""

    def __init__(self, given: Mapping[Any, Any]) -> None:
        self.values = dict(given)
        # `to_dict()` of a config object, or a `params.json`, lists every setting of RLlib's.
        self.is_complete = {"sample_collector", "tf_session_args"} <= self.values.keys()
        self.origins: dict[str, str] = {}  # For each translated key, the one that the user wrote.
        self.translated: list[str] = []
        self.ignored: list[str] = []
        self.cautions: list[str] = []
        self.problems: list[ConfigError] = []

    @property
    def is_from_rllib(self) -> bool:
        """Whether some setting so far has shown that the config was written for RLlib."""
        return bool(self.translated or self.ignored)

    @property
    def is_atari(self) -> bool:
        """Whether the environment is an Atari game that this trainer preprocesses."""
        env = self.values.get("env")
        is_game = isinstance(env, str) and ("ALE/" in env or "NoFrameskip" in env)
        return is_game and not self.values.get("env_wrappers")

    def count(self, key: str, default: float) -> Any:
        """Return a setting for use in a formula. A value that is no number is refused elsewhere."""
        value = self.values.get(key)
        return value if isinstance(value, Real) else default

    def take_number(self, key: str) -> Any:
        """Remove a numeric setting that only RLlib has, and return it, or None if it is unset."""
        value = self.values.pop(key, None)
        if value is None or (isinstance(value, Real) and 0 <= float(value) < 1e15):
            return value
        self.refuse(key, f"{key} must be a number of 0 or more, not {value!r}.")
        return None

    def put(self, key: str, value: Any, *, origin: str) -> None:
        self.values[key] = value
        self.origins[key] = origin = self.origins.get(origin, origin)
        shown = f": {value!r}" if len(repr(value)) < 60 else ""
        self.translated.append(f"{origin} becomes {key}{shown}")

    def ignore(self, *keys: str) -> None:
        for key in keys:
            if key in self.values:
                del self.values[key]
                self.ignored.append(self.origins.get(key, key))

    def refuse(self, key: str, message: str) -> None:
        self.values.pop(key, None)
        self.problems.append(ConfigError(message, self.path_of(key)))

    def add_record_of(self, other: "Draft") -> None:
        """Add what has changed in another config, as in another trial of one sweep."""
        self.is_complete |= other.is_complete
        for name in ("translated", "ignored", "cautions"):
            setattr(self, name, list(dict.fromkeys(getattr(self, name) + getattr(other, name))))

    def path_of(self, key: str) -> tuple[str, ...]:
        return tuple(self.origins.get(key, key).split("."))
