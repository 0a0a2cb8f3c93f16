"""The bundled APPO."""

from ..task import arguments, report


def main() -> None:
    env, seed, settings = arguments()
    import ray

    from rl_metrics_plugin import APPO

    if settings.get("num_workers") != 0:
        ray.init(num_cpus=2, include_dashboard=False)
    trainer = APPO(config={"env": env, "seed": seed, **settings})
    while True:
        rl = trainer.train()["rl"]
        report(rl["step"], rl["sampling"]["return_mean"])


if __name__ == "__main__":
    main()
