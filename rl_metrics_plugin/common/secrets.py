"""Masks passwords, tokens and keys in all that is made to be shared.

A value is a secret if the name of its key says so, or if it is the password in a URI. A secret that
has been masked once is remembered, so that it is also found where an error message quotes it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

MASK = "[masked]"

# A key that has one of these words anywhere, as `secret_access_key` does.
_SECRET_WORDS = {"password", "passwd", "pwd", "passphrase", "secret", "secrets", "apikey"}
# A key that ends in one of these words. `token_limit` and `auth_mode` are no secrets.
_SECRET_ENDINGS = {"auth", "authorization", "bearer", "cookie", "credential", "credentials"}
_SECRET_ENDINGS |= {"jwt", "pass", "pat", "pw", "sig", "signature", "token", "webhook"}
# The word before `key` that makes it a secret. `obs_key` names a part of an observation.
_SECRET_KEY_KINDS = {"access", "account", "api", "app", "auth", "client", "encryption", "licence"}
_SECRET_KEY_KINDS |= {"license", "master", "private", "service", "session", "signing", "ssh"}
# The word before `token` or `pass` that makes it a term of machine learning.
_ORDINARY_KINDS = {"backward", "bos", "cls", "end", "eos", "forward", "mask", "pad", "per", "sep"}
_ORDINARY_KINDS |= {"special", "start", "stop", "unk"}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOOKS_GENERATED = re.compile(r"(?![/.~])(?=.*\d)(?=.*[A-Za-z])\S{16,}")  # But no path.
# Anywhere in a key, these make it a secret if its value looks generated.
_SUSPECT_WORDS = {"auth", "credential", "credentials", "token", "tokens"}

_IN_URIS = (
    # A password may hold any sign. Digits and a slash are a port, with a path that has an `@`.
    re.compile(r"://[^\s/:@]*:(?!\d+/)(?P<value>[^\s'\"]+)(?=@)"),
    re.compile(r"://(?P<value>(?=[^\s/:@]*\d)[^\s/:@]{16,})(?=:?@)"),  # A token as the user.
)
# As in a printed dict, and as in a URI's query, a connection string or a command line.
_QUOTED_PAIR = re.compile(
    r"""(?<![\w-])(?P<before>(?P<key>[\w-]{1,64})(['"]: ?|=)(?P<quote>['"]))"""
    r"""(?P<value>[^\n\\]+?)(?=(?P=quote))"""
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?P<key>[\w-]{1,64})=(?=(?P<value>[^\s&;,'"\\)]+))""")
_FLAG = re.compile(
    r"""(?<![\w-])(?P<key>--[\w-]{1,64}) +(?P<quote>['"])?"""
    r"""(?=(?P<value>(?(quote)[^\n'"]+|[^\s'"-][^\s'"]*)))"""
)
# As in an HTTP header. Without a scheme or a digit, what follows the colon may be a sentence.
_HEADER = re.compile(
    r"""(?<![\w-])(?P<key>[\w-]{1,64})['"]?: ?(?:(?:Bearer|Basic|Token) |(?=[^\s,'"]*\d))"""
    r"""(?P<value>[^\s,'"(){}\[\]]{4,})"""
)

_SHORTEST_REMEMBERED = 8  # A shorter text may well occur in a message by chance.
_SMALLEST_NUMBER = 1000  # A smaller whole number is a size or a count, and no PIN.

_remembered: set[str] = set()


def masked(value: Any, key: object = "") -> Any:
    """Return a copy of nested dicts and lists without their secrets. `key` is that of `value`."""
    if _is_secret(key, value):
        return _all_masked(value)
    if isinstance(value, Mapping):
        label = value.get("name", value.get("key", ""))  # As in `{name: API_KEY, value: ...}`.
        return {
            name: masked(part, label if name == "value" else name) for name, part in value.items()
        }
    if type(value) in (list, tuple):
        if _is_named_secret(value):
            return type(value)([value[0], _all_masked(value[1])])
        # In the arguments of a program, a flag such as `--token` is the key of the next item.
        return type(value)(map(masked, value, ["", *map(_as_flag, value)]))
    return masked_text(value) if isinstance(value, str) else value


def masked_text(text: str) -> str:
    """Mask the secrets that have been seen before, and those that the text itself names."""
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, MASK)
    spans = [match.span("value") for pattern in _IN_URIS for match in pattern.finditer(text)]
    for pattern in (_QUOTED_PAIR, _ASSIGNMENT, _FLAG, _HEADER):
        pairs = pattern.finditer(text)
        spans += [pair.span("value") for pair in pairs if _is_secret(pair["key"], pair["value"])]
    done_from = len(text)
    for start, end in sorted(spans, reverse=True):
        if end <= done_from:
            _remember(text[start:end])
            text = text[:start] + MASK + text[end:]
            done_from = start
    return text


def remember_secrets(config: Any) -> None:
    """Have the secrets of a config masked in every later message of this process."""
    masked(config)


def masked_paths(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yield the keys that lead to each value which has been masked, wholly or in part."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from masked_paths(part, (*path, key))
    elif isinstance(value, list | tuple):
        if any(next(masked_paths(part), None) is not None for part in value):
            yield path
    elif isinstance(value, str) and MASK in value:
        yield path


def _is_named_secret(pair: Sequence[Any]) -> bool:
    """Whether this is a secret's name with its value. `["pass", "shoot"]` is a list of words."""
    if len(pair) != 2 or not isinstance(pair[1], str):
        return False
    return _is_secret(*pair) and not re.fullmatch(r"[A-Za-z_]{,15}", pair[1])


def _looks_generated(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, str) and _LOOKS_GENERATED.fullmatch(item) for item in items)


def _as_flag(item: object) -> str:
    return item if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) else ""


def _is_secret(key: object, value: Any) -> bool:
    """Whether `key` names a secret. Of a flat key such as `auth/user`, each part counts."""
    return isinstance(key, str) and any(_names_secret(part, value) for part in key.split("/"))


def _names_secret(key: str, value: Any) -> bool:
    words = [word.lower() for word in _WORD.findall(key)]
    before, last = ["", "", *words][-2:]
    if _SECRET_WORDS.intersection(words) or last.endswith("password"):
        return True
    if last in ("key", "keys"):
        return before in _SECRET_KEY_KINDS or _looks_generated(value)
    if _SUSPECT_WORDS.intersection(words) and _looks_generated(value):
        return True
    if last == "url" and before == "webhook":
        return True
    return last in _SECRET_ENDINGS and before not in _ORDINARY_KINDS


def _all_masked(value: Any) -> Any:
    """Mask all that could be a secret. Flags, small numbers and fractions cannot."""
    if isinstance(value, Mapping):
        return {name: _all_masked(part) for name, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_all_masked, value))
    is_text = isinstance(value, str | bytes) and bool(value)
    if is_text or (type(value) is int and value >= _SMALLEST_NUMBER):
        _remember(str(value))
        return MASK
    return value


def _remember(secret: str) -> None:
    """Remember a secret, unless it is a plain word or number, which messages have too."""
    is_plain = secret.isalpha() or secret.isdigit()
    if len(secret) >= _SHORTEST_REMEMBERED and not is_plain and MASK not in secret:
        _remembered.add(secret)
