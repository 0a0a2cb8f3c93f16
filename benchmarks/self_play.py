"""How well `self_play: true` plays three games: `python -m benchmarks.self_play [GAME...]`.

Each run is one `rl-metrics train` with nothing but `env`, `self_play` and a seed. Its time is that
of the whole command, and the policy is the checkpoint that the package takes for the best.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import games
from rl_metrics_plugin import load_policy

COMMAND = str(Path(sys.executable).with_name("rl-metrics"))
GAMES_PER_OPPONENT = 1000
START_AND_END_S = 40  # Of a run's time, this much is left for Ray and for the last iteration.


def tic_tac_toe(folder: str) -> str:
    act = load_policy(folder).act
    first, second = (games.lost_lines(act, begins=begins) for begins in (True, False))
    return "loses {} of {} lines as the first player, and {} of {} as the second".format(
        *first, *second
    )


def connect_four(folder: str) -> str:
    def win_rate(opponent: str) -> float:
        options = ["--opponent", opponent, "--episodes", str(GAMES_PER_OPPONENT), "--json"]
        done = run("evaluate", folder, "--allow-import", *options)
        return float(json.loads(done)["win_rate"])

    against_random = win_rate("random")
    against_rule = win_rate("benchmarks.games:win_or_block")
    return f"wins {against_random:.1%} against random, and {against_rule:.1%} against win-or-block"


def kuhn_poker(folder: str) -> str:
    return (
        f"exploitability {games.kuhn_exploitability(load_policy(folder).action_probabilities):.3f}"
    )


class Game(NamedTuple):
    env: str
    seconds: int
    judge: Callable[[str], str]


GAMES = {
    "tic-tac-toe": Game("pettingzoo.classic.tictactoe_v3", 180, tic_tac_toe),
    "connect-four": Game("pettingzoo.classic.connect_four_v3", 600, connect_four),
    "kuhn-poker": Game("benchmarks.games:KuhnPoker", 180, kuhn_poker),
}


def run(*arguments: str) -> str:
    return subprocess.run([COMMAND, *arguments], check=True, capture_output=True, text=True).stdout


def row_for(name: str, seed: int, folder: str) -> str:
    game = GAMES[name]
    options = ["--run", "APPO", "--env", game.env, "--config", f"{{self_play: true, seed: {seed}}}"]
    stop = f"{{time_total_s: {game.seconds - START_AND_END_S}}}"
    started = time.monotonic()
    run("train", *options, "--stop", stop, "--output", folder)
    seconds = time.monotonic() - started
    (report,) = json.loads(run("report", folder, "--json"))["trials"]
    warnings = [each["check"] for each in report["findings"] if each["severity"] != "info"]
    warnings += report["rules"]
    cells = (
        name,
        seed,
        f"{seconds:.0f}",
        f"{report['steps']:,}",
        game.judge(folder),
        ", ".join(warnings) or "none",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=list(GAMES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", help="Keep the runs in this folder.")
    asked = parser.parse_args()
    print("| game | seed | seconds | steps | result | warnings |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in asked.games:
            for seed in asked.seeds:
                print(row_for(name, seed, f"{asked.output or scratch}/{name}-{seed}"), flush=True)


if __name__ == "__main__":
    main()
