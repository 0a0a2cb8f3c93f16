"""Turns a URL of Apprise into a function that delivers an alert, and keeps the URL out of logs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rl_metrics_plugin.common.secrets import remember_secrets
from rl_metrics_plugin.metrics.record import Event

Receiver = Callable[[Event], object]

_NOTIFY_TYPES = {"info": "info", "warning": "warning", "error": "failure"}
# These print the URLs that they request.
_TALKATIVE_LOGGERS = (
    "apprise",
    "urllib3.connection",
    "urllib3.connectionpool",
    "urllib3.poolmanager",
    "urllib3.util.retry",
)

_is_handling_url = ContextVar("is_handling_url", default=False)


def receiver_at(url: str) -> Receiver:
    """Raise if Apprise is not installed, or does not know such a URL. No message quotes it."""
    try:
        import apprise
    except ImportError:
        raise ImportError('A URL needs the extra "alerts": pip install ".[alerts]"') from None

    remember_secrets({"webhook": url})
    services = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False))
    with _without_logs():
        is_known = services.add(url.strip())
    if not is_known:
        raise ValueError(
            "Apprise does not know this kind of URL, or a part of it is missing. A plain webhook"
            " is json://host/path, or jsons://host/path for HTTPS."
        )

    def deliver(alert: Event) -> None:
        title, _, body = alert.text.partition("\n")
        kind = apprise.NotifyType(_NOTIFY_TYPES[alert.severity])
        with _without_logs():
            is_delivered = services.notify(
                body, title, notify_type=kind, body_format=apprise.NotifyFormat.TEXT
            )
        if not is_delivered:
            raise ConnectionError("the receiver has refused it, or cannot be reached")

    return deliver


@contextmanager
def _without_logs() -> Iterator[None]:
    """Drop what this thread's requests would log. Those of other threads are logged as before."""
    for name in _TALKATIVE_LOGGERS:
        logging.getLogger(name).addFilter(_is_of_other_requests)
    token = _is_handling_url.set(True)
    try:
        yield
    finally:
        _is_handling_url.reset(token)


def _is_of_other_requests(record: logging.LogRecord) -> bool:
    return not _is_handling_url.get()
