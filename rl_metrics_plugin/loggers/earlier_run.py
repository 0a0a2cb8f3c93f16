"""Moves an earlier run out of a folder that a new run is about to take."""

from pathlib import Path

from rl_metrics_plugin.common.storage import EARLIER_RUNS, STATUS, Place
from rl_metrics_plugin.dumps import names as dump_names

from . import progress_csv, state_log
from .tensorboard.dashboard import GLANCE
from .tensorboard.event_file import event_files, read_file
from .tensorboard.tags import STOCK_PREFIX

_OUR_FILES = (progress_csv.NAME, state_log.STATES, state_log.CONFIG, STATUS)
_OUR_TAGS = (f"{GLANCE}/", STOCK_PREFIX, "health/plugin_faults")


def dumps_in(folder: Path) -> set[Path]:
    dumps = (folder / dump_names.FOLDER).glob("*")
    return {file for file in dumps if dump_names.DUMP_FILE.fullmatch(file.name)}


def move_aside(folder: Path, dumps: set[Path]) -> Place | None:
    """Move `dumps` and the logs to a new folder below, and return that, or None if none are there.

    The event files of another writer stay, since that may have them open.
    """
    files = [folder / name for name in _OUR_FILES]
    files += [file for _, file in event_files(folder) if _is_ours(file)]
    files = [file for file in (*files, *dumps) if file.exists()]
    if not files:
        return None
    target = (Place.of(folder) / EARLIER_RUNS / (folder.name or "run")).first_free()
    for file in files:
        Place.of(file).move_to(target / file.relative_to(folder).as_posix())
    return target


def _is_ours(file: Path) -> bool:
    values = (value for event in read_file(file) for value in event.summary.value)
    return any(value.tag.startswith(_OUR_TAGS) for value in values)
