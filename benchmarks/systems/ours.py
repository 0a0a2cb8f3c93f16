"""The bundled trainer, on its default code paths. Its batches are counted as they pass."""

from .task import TASKS, arguments, report


def main() -> None:
    name, seed, settings = arguments()
    task = TASKS[name]
    import gymnasium as gym

    import rl_metrics_plugin

    algorithm = getattr(rl_metrics_plugin, settings.pop("algorithm"))
    if settings["num_workers"]:
        import ray

        ray.init(num_cpus=2, include_dashboard=False)
    trainer = algorithm(
        config={
            "env": task.env if task.is_vector else lambda _: gym.make(task.env),
            "seed": seed,
            "train_batch_size": task.batch_size,
            "rollout_fragment_length": task.fragment_length,
            "min_time_s_per_iteration": 0.25,
            **settings,
        }
    )
    trained, next_batch = 0.0, trainer._loop._feed.next

    def counted_batch(iteration):
        nonlocal trained
        batch = next_batch(iteration)
        trained += batch.new_steps
        return batch

    trainer._loop._feed.next = counted_batch
    while True:
        mean_return = trainer.train()["rl"]["sampling"]["return_mean"]
        report(trained, mean_return)


if __name__ == "__main__":
    main()
