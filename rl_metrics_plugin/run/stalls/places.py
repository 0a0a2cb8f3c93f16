"""Reads a run's stacks: whether they show a reason for a pause, and where each thread waits."""

import re
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from rl_metrics_plugin.common.display import as_duration, listed
from rl_metrics_plugin.run.stalls.sentinel import Frame, Sighting, ThreadStack

_PACKAGE = str(Path(__file__).parents[2])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r".*[/\\](site|dist)-packages[/\\]")

_DEBUGGER = re.compile(r"[/\\](i?pdb|bdb|rpdb|pudb)(\.py$|[/\\])")
_WAITS_FOR_A_DEVELOPER = {"offer_debugger", "do_wait_suspend", "wait_for_client"}
_COMPILER = re.compile(r"importlib\._bootstrap|[/\\](_inductor|convert_frame\.py|compiler\.py)")
_EVALUATION = re.compile(r"evaluat(e|ion)(?!_actions)|(^|_)eval($|_(?!frame))|^run_aside$")
_WHOLE_LOOP = re.compile(r"(^|_)(train|learn|fit)(_|$)")  # Such as `train_and_evaluate`.
_COLLECTIVE = re.compile(r"torch[/\\]distributed[/\\]")
_NOTEBOOK = re.compile(r"[/\\](ipykernel|IPython)[/\\]")
_INTERESTING_FUNCTIONS = ("step", "reset")
_MOST_PLACES = 20


def is_with_developer(threads: Sequence[ThreadStack]) -> bool:
    """Whether a debugger or an interactive prompt is waiting for a person."""
    return any(map(_is_in_debugger, threads)) or any(map(_is_at_prompt, threads))


def _is_in_debugger(thread: ThreadStack) -> bool:
    """`python -m pdb` is among the outer frames of all that it runs, so those do not count."""
    own = next((n for n, frame in enumerate(thread.frames) if _is_users(frame)), None)
    is_in_pdb = any(_DEBUGGER.search(frame.file) for frame in thread.frames[:own])
    return is_in_pdb or any(frame.function in _WAITS_FOR_A_DEVELOPER for frame in thread.frames)


def _is_at_prompt(thread: ThreadStack) -> bool:
    is_notebook = any(_NOTEBOOK.search(frame.file) for frame in thread.frames)
    runs_cell = any(frame.function == "run_code" for frame in thread.frames)
    return thread.name == "MainThread" and is_notebook and not runs_cell


def is_evaluating_or_compiling(threads: Sequence[ThreadStack]) -> bool:
    """Whether a thread is at work that may take far longer than an iteration.

    An evaluation that waits in a collective does not count, since ranks often deadlock there.
    """
    return any(
        (_EVALUATION.search(frame.function) and not _WHOLE_LOOP.search(frame.function))
        or _COMPILER.search(frame.file)
        for thread in threads
        if not (thread.frames and _COLLECTIVE.search(thread.frames[0].file))
        for frame in thread.frames
    )


def longest_step_s(sighting: Sighting) -> float:
    """Step zero has a timeout of its own, after which its thread is left behind."""
    return max((each.step_s for each in sighting.threads if each.name != "step-zero"), default=0)


def describe(sightings: Iterable[Sighting], silent: Sequence[str]) -> list[str]:
    """Return a line for each place at which threads wait, with those in a `step` first.

    `silent` has the roles of the processes that have stopped answering.
    """
    waiting: dict[str, list[str]] = {}
    for sighting in sorted(
        sightings, key=lambda each: (each.role not in silent, -longest_step_s(each))
    ):
        if sighting.role in silent and not sighting.threads:
            waiting.setdefault("no answer. It is suspended, or has died", []).append(sighting.role)
        for thread in sorted(sighting.threads, key=lambda each: -each.step_s):
            is_main = thread.name == "MainThread"
            if is_main or not all(map(_is_plumbing, thread.frames)):
                who = sighting.role if is_main else f"{sighting.role}, thread {thread.name}"
                waiting.setdefault(_place_of(thread), []).append(who)
    return [f"  {listed(who)}: {place}" for place, who in waiting.items()][:_MOST_PLACES]


def _place_of(thread: ThreadStack) -> str:
    """Name the innermost function, and the callers that tell the most."""
    frames = thread.frames
    if not frames or frames[0].function == "main_loop":  # Ray's, in an actor with no call to run.
        return "idle"
    callers = [
        next((each for each in frames if not _is_plumbing(each)), None),
        next((each for each in frames if each.function in _INTERESTING_FUNCTIONS), None),
        next(filter(_is_users, frames), None),
    ]
    shown = dict.fromkeys(each for each in frames if each is frames[0] or each in callers)
    place = ", called from ".join(map(_named, shown))
    return f"{place}, for {as_duration(thread.step_s)}" if thread.step_s >= 1 else place


def _named(frame: Frame) -> str:
    file = frame.file
    if not _is_users(frame):
        file = _INSTALLED.sub("", file).removeprefix(f"{Path(_PACKAGE).parent}/")
        file = file.removeprefix(f"{_STANDARD_LIBRARY}/")
    return f"{frame.function} ({file}:{frame.line})"


def _is_users(frame: Frame) -> bool:
    is_ours = frame.file.startswith(_PACKAGE)
    return not (is_ours or _INSTALLED.match(frame.file) or _is_plumbing(frame))


def _is_plumbing(frame: Frame) -> bool:
    """Whether a frame is of Python's standard library or of Ray's core."""
    installed = _INSTALLED.match(frame.file)
    if installed:
        return frame.file[installed.end() :].startswith(("ray/_", "ray/util/", "tqdm/"))
    return frame.file.startswith((_STANDARD_LIBRARY, "<frozen"))
