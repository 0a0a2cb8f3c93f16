"""The bytes that the bundled trainer moves: `python -m benchmarks.sizing`."""

import pickle

from rl_metrics_plugin import IMPALA

CASES = {
    "CartPole": {"env": "CartPole-v1"},
    "CartPole, LSTM": {"env": "CartPole-v1", "model": {"use_lstm": True}},
    "Pong": {"env": "ALE/Pong-v5"},
}
LIKE_AN_ACTOR = {"num_gpus": 1, "_fake_gpus": True}  # Then, too, each frame is sent once.


def main() -> None:
    for name, config in CASES.items():
        trainer = IMPALA(config={**config, "num_workers": 0, **LIKE_AN_ACTOR})
        ((sample, fragments),) = trainer._loop._samplers.collect(wait=True)
        (model,) = trainer._loop.copy_of_models().values()
        trainer.stop()
        per_step = len(pickle.dumps(fragments, protocol=5)) / sample.steps
        print(f"{name}: {per_step:,.0f} bytes per step, {model.flat_weights().nbytes:,} of weights")


if __name__ == "__main__":
    main()
