"""The bundled APPO, which takes one turn for each line of its input, and reports its steps/s."""

import sys
import time

from ..task import REPORT_MARK, arguments

TURN_S = 1.5


def main() -> None:
    env, seed, settings = arguments()
    from rl_metrics_plugin import APPO

    trainer = APPO(config={"env": env, "seed": seed, **settings})
    for _ in sys.stdin:
        # The samplers have worked ahead during the pause, so one iteration is not timed.
        first = last = trainer.train()["rl"]["step"]
        start = time.perf_counter()
        while time.perf_counter() - start < TURN_S:
            last = trainer.train()["rl"]["step"]
        print(REPORT_MARK, (last - first) / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main()
