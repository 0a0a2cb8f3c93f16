import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as reference

from rl_metrics_plugin.trainer.config import APPOConfig, Config
from rl_metrics_plugin.trainer.learning.collectives import UpdateStats
from rl_metrics_plugin.trainer.learning.learner import adapted
from rl_metrics_plugin.trainer.learning.losses import Coefficients, total_loss
from rl_metrics_plugin.trainer.learning.optimizers import clip_gradients
from rl_metrics_plugin.trainer.learning.statistics import ForwardPass, statistics
from rl_metrics_plugin.trainer.learning.targets import TargetPolicy, with_targets
from rl_metrics_plugin.trainer.models.distributions import Categorical, distribution_for
from rl_metrics_plugin.trainer.models.model import Prediction, RunningMoments
from rl_metrics_plugin.trainer.sampling.batches import Batch

IMPALA = Config(env="unused", vf_loss_coeff=0.5).for_learner(is_continuous=False)
APPO = APPOConfig(env="unused", vf_loss_coeff=0.5, clip_param=0.4).for_learner(is_continuous=False)


def logits(p):
    """For two steps of one environment, with probability `p` of action 0."""
    return torch.tensor([p, 1 - p]).log().expand(2, 1, 2)


def one_step(behaviour, reward=1.0):
    """A one-step episode that takes action 0, and then a reset that must count for nothing."""
    return Batch(
        obs=[],
        version=torch.zeros(1, 1),
        first=torch.tensor([[True], [False], [True]]),
        outputs=behaviour,
        actions=torch.tensor([[0], [1]]),
        rewards=torch.tensor([[reward], [1e6]]),
        terminated=torch.tensor([[True], [False]]),
        ended=torch.tensor([[True], [False]]),
    )


def predicting(outputs):
    padded = torch.cat([outputs, outputs[:1]]).requires_grad_()
    return Prediction(padded, torch.tensor([[0.0], [50], [-50]]))


def loss_of(config, batch, prediction, coefficients, target=None):
    current, distribution = prediction.without_last_row(), Categorical(2)
    target = TargetPolicy.of(batch, current.outputs if target is None else target, distribution)
    columns = with_targets(batch, batch["rewards"], prediction.values, target, config)
    loss = total_loss(columns, current, distribution, config, coefficients, valid_steps=1)
    return loss, statistics([ForwardPass.of(columns, current, loss, 0)], distribution, config)


def test_impalas_loss_on_paper():
    loss, stats = loss_of(
        IMPALA,
        one_step(logits(0.5), reward=2),
        predicting(logits(0.25)),
        Coefficients(entropy=0.1),
    )
    # The ratio is 1/2, so the target and the advantage are both 1.
    entropy = 0.25 * math.log(4) + 0.75 * math.log(4 / 3)
    assert loss.item() == pytest.approx(math.log(4) + 0.5 * 0.5 - 0.1 * entropy)
    assert stats["behaviour_kl"].item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))
    assert stats["current_over_behaviour_max"].item() == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("behaviour", "target", "current", "reward", "expected"),
    [
        (0.5, 0.5, 0.6, 1, -1.2),  # Within the clip.
        (0.5, 0.5, 0.9, 1, -1.4),  # A gain is clipped,
        (0.5, 0.5, 0.9, -1, 1.8),  # and a loss is not.
        (0.8, 0.1, 0.2, 1, -0.5 / 8),  # min(8, 2) * 0.2 / 0.8, on an advantage of 1/8.
    ],
)
def test_appos_surrogate_on_paper(behaviour, target, current, reward, expected):
    arguments = APPO, one_step(logits(behaviour), reward), predicting(logits(current))
    free, stats = loss_of(*arguments, Coefficients(0), logits(target))
    penalized, _ = loss_of(*arguments, Coefficients(0, kl=3), logits(target))
    assert stats["policy_loss"].item() == pytest.approx(expected)
    kl = sum(p * math.log(p / q) for p, q in [(target, current), (1 - target, 1 - current)])
    assert (penalized - free).item() == pytest.approx(3 * kl, rel=1e-4)


@pytest.mark.parametrize("low", [-100.0, -200.0, -math.inf])
@pytest.mark.parametrize("which", range(7))
def test_losses_and_gradients_stay_finite_when_a_probability_underflows(low, which):
    tiny = torch.tensor([low, 0]).expand(2, 1, 2)
    behaviour, target, current = (tiny if (which + 1) >> i & 1 else logits(0.5) for i in range(3))
    batch, prediction = one_step(behaviour, reward=-1), predicting(current)
    for loss, stats in (
        loss_of(IMPALA, batch, prediction, Coefficients(0.01)),
        loss_of(APPO, batch, prediction, Coefficients(0.01, kl=1), target),
    ):
        (gradient,) = torch.autograd.grad(loss, prediction.outputs)
        numbers = {name: value.item() for name, value in stats.items()}
        assert all(map(math.isfinite, UpdateStats(1, numbers.copy).read().values()))
        assert gradient.isfinite().all()


@pytest.mark.parametrize(
    ("space", "parts"),
    [
        (spaces.Discrete(3), lambda x: [reference.Categorical(logits=x)]),
        (
            spaces.MultiDiscrete([2, 3]),
            lambda x: [reference.Categorical(logits=part) for part in x.split([2, 3], -1)],
        ),
        (
            spaces.MultiBinary(2),
            lambda x: [reference.Categorical(logits=part) for part in x.split(2, -1)],
        ),
        (
            spaces.Dict(
                a=spaces.Box(-1, 1, (1,)),
                b=spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))]),
            ),
            lambda x: [
                reference.Normal(x[..., 3], x[..., 5].exp()),
                reference.Categorical(logits=x[..., :3]),
                reference.Normal(x[..., 4], x[..., 6].exp()),
            ],
        ),
        (
            spaces.Box(-1, 1, (2,)),
            lambda x: [reference.Normal(x[..., i], x[..., i + 2].exp()) for i in (0, 1)],
        ),
    ],
)
def test_distributions_agree_with_pytorchs(space, parts):
    ours, rng = distribution_for(space), np.random.default_rng(0)
    p, q = torch.tensor(rng.normal(size=(2, 1, ours.num_outputs)), dtype=torch.float32)
    many = p.expand(20_000, -1)
    actions = torch.from_numpy(ours.sample(many.numpy(), rng))
    each = zip(parts(many), actions.reshape(len(many), -1).T, strict=True)
    log_prob = ours.log_prob(many, actions)
    torch.testing.assert_close(log_prob, sum(part.log_prob(own) for part, own in each))
    torch.testing.assert_close(ours.entropy(p), sum(part.entropy() for part in parts(p)))
    torch.testing.assert_close(ours.kl(p, q), sum(map(reference.kl_divergence, parts(p), parts(q))))
    assert -log_prob.mean() == pytest.approx(ours.entropy(p).item(), abs=0.03)


@pytest.mark.parametrize(
    ("by", "expected"),
    [("global_norm", [3 / 13, 4 / 13, 12 / 13]), ("norm", [0.6, 0.8, 1]), ("value", [1, 1, 1])],
)
def test_gradient_clipping_on_paper(by, expected):
    parameters = [torch.nn.Parameter(torch.zeros(n)) for n in (2, 1)]
    parameters[0].grad, parameters[1].grad = torch.tensor([3.0, 4]), torch.tensor([12.0])
    clip_gradients(parameters, 1.0, by, norm=13.0)
    assert torch.cat([p.grad for p in parameters]).tolist() == pytest.approx(expected, rel=1e-5)


def test_the_kl_coefficient_moves_towards_its_target_and_never_vanishes():
    assert [adapted(1, kl, 0.01) for kl in (0.004, 0.01, 0.021)] == [0.5, 1, 1.5]
    assert adapted(1e-4, 0, 0.01) == 1e-4


def test_running_moments_are_those_of_all_samples():
    samples = torch.tensor(np.random.default_rng(0).normal(5, 3, (100, 2)))
    moments = RunningMoments((2,))
    for part in samples.split([1, 0, 30, 69]):
        moments.update(part, gather=lambda own: own[None])
    torch.testing.assert_close(moments.mean, samples.mean(0))
    torch.testing.assert_close(moments.variance, samples.var(0, correction=0))
