"""EnvPool's own environments, under a name and from a callable."""

import gymnasium as gym
import pytest

from rl_metrics_plugin import APPO, attach, load_policy
from rl_metrics_plugin.environments import checker
from rl_metrics_plugin.trainer.envs.env_pool import seedable
from rl_metrics_plugin.trainer.sampling.rollout import Camera
from tests.trainer.probes import MINIBATCHES, trainer, weights

envpool = pytest.importorskip("envpool")


def own_pool(context):
    return envpool.make_gymnasium("CartPole-v1", num_envs=context.num_envs, num_threads=1)


def wrapped_pool(context):
    return gym.wrappers.vector.RecordEpisodeStatistics(own_pool(context))


@pytest.mark.parametrize("env", ["envpool:CartPole-v1", own_pool, wrapped_pool])
def test_the_seed_decides_the_episodes_although_a_pool_ignores_it_on_reset(env, recwarn):
    def first_observations_and_weights(seed):
        with trainer(APPO, MINIBATCHES, env=env, seed=seed) as built:
            observations = built._loop._samplers._sampler._envs.observations[0].tobytes()
            sampling = built.train()["rl"]["sampling"]
            assert sampling["return_mean"] == sampling["length_mean"] > 8
            return observations, weights(built)

    first, again, other = map(first_observations_and_weights, (0, 0, 1))
    assert first == again
    assert first[0] != other[0]
    assert not [each for each in recwarn if "EnvPool" in str(each.message)]


def test_a_watched_run_bootstraps_at_the_time_limit_and_its_policy_loads(tmp_path, warned):
    config = {"env": "envpool:Pendulum-v1", "env_config": {"max_episode_steps": 10}}
    with (
        trainer(APPO, MINIBATCHES, evaluation_interval=1, **config) as built,
        attach(built, logdir=tmp_path / "logs"),
    ):
        rl = built.train()["rl"]
        _, fragments = built._loop._samplers._sampler.sample(None)
        policy = load_policy(built.save(str(tmp_path / "saved")))
    lengths = rl["sampling"], rl["evaluation"], rl["step_zero"]["random"]
    assert [each["length_mean"] for each in lengths] == [10] * 3
    fragment = fragments["default_policy"]
    assert (fragment["ended"].any(), fragment["terminated"].any()) == (True, False)
    assert policy.act([1, 0, 0]).shape == (1,)
    assert warned() == []


def test_an_atari_game_learns_from_the_signs_of_its_rewards():
    with trainer(APPO, MINIBATCHES, env="envpool:Pong-v5", num_envs_per_worker=1) as built:
        assert built._loop._sampler_spec.clip_rewards


def asynchronous(context):
    return envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)


@pytest.mark.parametrize(
    ("env", "env_config", "message"),
    [
        ("envpool:Cartpole-v9", {}, "EnvPool has no task 'Cartpole-v9'"),
        ("envpool:CartPole-v1", {"seed": 1}, "env_config has seed, which the trainer sets"),
        ("envpool:CartPole-v1", {"gravity": 1}, "cannot take this env_config.*gravity"),
        ("envpool:Pong-v5", {"reward_clip": True}, "would not be the game's scores"),
        (asynchronous, {}, "returns other environments on each step"),
    ],
)
def test_a_pool_that_cannot_be_trained_on_is_refused(env, env_config, message):
    with pytest.raises(ValueError, match=message):
        APPO(config={**MINIBATCHES, "env": env, "env_config": env_config})


def test_a_pool_is_filmed_and_logs_none_of_its_bookkeeping():
    with trainer(APPO, MINIBATCHES, env="envpool:CartPole-v1") as built:
        assert "info" not in built.train()["rl"]["sampling"]
        camera = Camera(built._loop.env)
        pictures = list(camera.film(built._loop.copy_of_models(), 0, 2, explore=True))
        assert built._loop.env.creator.reward_threshold == 475
    assert [each.shape for each in pictures] == [(400, 600, 3)] * 2


def test_a_wrapper_for_single_environments_is_refused():
    wrappers = ["gymnasium.wrappers.FlattenObservation"]
    with pytest.raises(ValueError, match="FlattenObservation wraps a single environment"):
        APPO(config={**MINIBATCHES, "env": "envpool:CartPole-v1", "env_wrappers": wrappers})


def test_a_raw_pool_is_blamed_for_its_seed_and_not_for_its_reset():
    def make():
        return envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1)

    (violation,) = checker.check(make, checker.QUICK).violations
    assert violation.check == "seed_ignored"
    assert "The seed does not reach EnvPool" in violation.seen


def test_a_pool_that_is_seeded_is_not_blamed_for_a_wrappers_state():
    class Drifting(gym.vector.VectorRewardWrapper):
        steps = 0

        def rewards(self, rewards):
            self.steps += 1
            return rewards + self.steps

    def make():
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1)
        return Drifting(seedable(pool))

    found = {each.check for each in checker.check(make, checker.QUICK).violations}
    assert "state_survives_reset" in found
    assert "seed_ignored" not in found
