"""A config on its way from RLlib's settings to ours."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from ..settings import ConfigError

FROM_RLLIB = "from_rllib"
_RLLIBS_BATCH_SIZE = 500


class Draft:
    """Holds the settings under flat keys such as `model.dim`, and a record of what has changed."""

    def __init__(self, given: Mapping[Any, Any], *, is_appo: bool = True) -> None:
        self.values = dict(given)
        self.is_appo = is_appo
        self.said_from_rllib = self.values.pop(FROM_RLLIB, None)
        # Only a config that says so is known to be of one API stack.
        self.is_new_stack = self.values.get("enable_rl_module_and_learner")
        # `to_dict()` of a config object, or a `params.json`, lists every setting of RLlib's.
        self.is_complete = {"sample_collector", "tf_session_args"} <= self.values.keys()
        self.has_model_config = False  # Whether the model is described as on the new API stack.
        self.updates_per_buffer: int | None = None  # Set if the config has a circular buffer.
        self.origins: dict[str, str] = {}  # For each translated key, the one that the user wrote.
        self.translated: list[str] = []
        self.ignored: list[str] = []
        self.cautions: list[str] = []
        self.problems: list[ConfigError] = []

    @property
    def is_from_rllib(self) -> bool:
        """Whether the config says that it is RLlib's, or has a setting that only RLlib has."""
        if self.said_from_rllib is not None:
            return bool(self.said_from_rllib)
        return bool(self.translated or self.ignored)

    @property
    def is_atari(self) -> bool:
        """Whether the environment is an Atari game that this trainer preprocesses."""
        env = self.values.get("env")
        is_game = isinstance(env, str) and ("ALE/" in env or "NoFrameskip" in env)
        return is_game and not self.values.get("env_wrappers")

    @property
    def epochs_key(self) -> str:
        return "num_sgd_iter" if "num_sgd_iter" in self.values else "num_epochs"

    @property
    def batch_size(self) -> Any:
        return self.count("train_batch_size", _RLLIBS_BATCH_SIZE) or _RLLIBS_BATCH_SIZE

    @property
    def steps_per_update(self) -> Any:
        return min(self.count("minibatch_size", 0) or self.batch_size, self.batch_size)

    @property
    def updates_per_batch(self) -> Any:
        """Count them as RLlib would, with its defaults for what the config leaves out."""
        return self.count(self.epochs_key, 1) * (self.batch_size // self.steps_per_update)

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
        is_same_key = origin == key and shown
        self.translated.append(
            f"{key} becomes {value!r}" if is_same_key else f"{origin} becomes {key}{shown}"
        )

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
