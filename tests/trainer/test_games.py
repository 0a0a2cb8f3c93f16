"""Turn-based games, opponents and self-play."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.games import KuhnPoker, kuhn_exploitability, lost_lines
from rl_metrics_plugin import APPO, IMPALA, Rule, attach, default_callbacks, load_policy, replay
from rl_metrics_plugin.health.goal import Goal
from rl_metrics_plugin.health.history import CannotEvaluateError, ReturnVsBaseline, RunHistory
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.trainer.best_checkpoint import find_checkpoint
from rl_metrics_plugin.trainer.league import League, Snapshot, performance_rating
from tests.board import Run
from tests.cli.test_policies import ALLOW, evaluated
from tests.stored.files import command, reported
from tests.trainer import games
from tests.trainer.crews import crew
from tests.trainer.games import Higher, script
from tests.trainer.probes import MINIBATCHES, TINY, learner_of, towers, trainer, weights
from tests.trainer.test_policies import fragments_of

SELF_PLAY = {**TINY, "env": Higher, "self_play": True, "lr": 0.01}


def test_a_move_gets_the_rewards_that_follow_it_up_to_the_agents_next_turn():
    moves = ("a", {"a": 1, "b": 100}), ("b", {"a": 2}), ("b", {"b": 4}), ("a", {"a": 8, "b": 16})
    with trainer(num_envs_per_worker=1, **script(*moves), policies=["a", "b"]) as built:
        ((sample, fragments),) = built._loop._samplers.collect(wait=True)
    a = fragments["a"]
    assert a["rewards"][:4, 0].tolist() == [3, 8, 3, 8]
    assert a["obs"][0][:4, 0, 0].tolist() == [0, 3, 0, 3]
    assert a["terminated"][:4, 0].tolist() == a["first"][1:5, 0].tolist() == [False, True] * 2
    assert a.valid.all()
    # What b is paid before its first move is in its return, but follows from no action of its own.
    assert sample.episodes[0].agent_returns == [("a", "a", 11), ("b", "b", 120)]


def test_a_truncated_game_bootstraps_from_the_final_observation_and_the_state():
    config = script(("a", {"a": 1}), ("b", {"a": 2}), truncates=True)
    fragment = fragments_of(**config, critic_only=["state"])["default_policy"]
    seen, state = (leaf[:3, 0].tolist() for leaf in fragment["obs"])
    assert (seen, state) == ([[0], [2], [0]], [[0, 0], [2, -2], [0, 0]])
    assert fragment.valid[:4, 0].tolist() == fragment["ended"][:4, 0].tolist() == [True, False] * 2
    assert not fragment["terminated"].any()


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(-3, 3), st.integers(-3, 3)), max_size=6),
    st.booleans(),
    st.integers(1, 5),
)
def test_any_game_gives_each_action_once_and_in_order(turns, truncates, length):
    moves = [
        ("a", {}),
        ("c", {"c": 5}),
        *((who, {"a": x, "b": y}) for who, x, y in turns),
        ("b", {}),
    ]
    times = [t for t, (who, _) in enumerate(moves) if who == "a"]
    spans = zip(times, [*times[1:], len(moves)], strict=True)
    expected = [(t, sum(pay.get("a", 0) for _, pay in moves[t:end])) for t, end in spans]
    config = {**script(*moves, leaves={"c": 2}, truncates=truncates), "policies": list("abc")}
    seen = []
    sizes = {"num_envs_per_worker": 1, "rollout_fragment_length": length}
    with trainer(**config, **sizes, policies_to_train=["a"]) as built:
        while len(seen) < 3 * len(expected):
            ((_, fragments),) = built._loop._samplers.collect(wait=True)
            for each in fragments.values():
                rows = np.stack([each["obs"][0][:-1, :, 0], each["rewards"]], -1).swapaxes(0, 1)
                seen += map(tuple, rows[each.valid.T].tolist())
    assert seen[: 3 * len(expected)] == 3 * expected


@pytest.mark.parametrize("kind", [IMPALA, APPO])
def test_self_play_learns_and_all_that_judges_it_goes_by_the_win_rate(kind, tmp_path, warned):
    with trainer(kind, SELF_PLAY, evaluation_interval=2) as built, attach(built, logdir=tmp_path):
        results = [built.train()["rl"] for _ in range(14)]
    random = results[0]["step_zero"]["random"]
    assert random["episodes"] == 100
    assert [random[f"{name}_rate"] for name in ("win", "draw")] == pytest.approx(
        [0.25, 0.5], abs=0.15
    )
    assert math.isnan(results[0]["evaluation"]["win_rate"])
    last = results[-1]["evaluation"]
    assert (last["win_rate"], last["loss_rate"]) == pytest.approx((0.5, 0), abs=0.12)
    assert last["rating"] > 100
    assert Run(tmp_path).steps("at_a_glance/1_win_rate")[:2] == [0, results[1]["step"]]
    report = reported(tmp_path)
    assert (report["judged_by"], report["has_gained"]) == ("rl/evaluation/win_rate", True)
    assert (report["random"], warned()) == (random["win_rate"], [])


@pytest.mark.parametrize(
    ("config", "plays_matches"),
    [
        ({"env": Higher}, True),
        (crew(a=(0, 0, 1, "box"), b=(0, 0, -1, "box")), True),
        (crew(a=(0, 0, 1, "box"), b=(0, 0, -2, "box")), False),
        (crew(a=(0, 0, 0, "box"), b=(0, 0, 0, "box")), False),
    ],
)
def test_only_a_zero_sum_game_plays_matches_without_being_told(config, plays_matches):
    with trainer(**config) as built:
        assert ("rating" in built.train()["rl"].get("evaluation", {})) == plays_matches


def test_in_a_match_a_policy_that_is_not_trained_gives_up_its_seat():
    config = {"env": Higher, "policies": ["a", "b"], "policies_to_train": ["b"]}
    with trainer(**config, evaluation_interval=1) as built:
        built.train()
        assert list(built.train()["rl"]["evaluation"]["policies"]) == ["a", "b"]
        assert math.isnan(built.train()["rl"]["evaluation"]["policies"]["a"]["agent_return_mean"])
        assert len(built._loop.league.snapshots) == 3


def test_only_a_game_without_chance_gets_random_openings_and_learns_nothing_from_them():
    moves = [("a", {}), ("b", {})] * 3 + [("a", {"a": 1, "b": -1})]
    with trainer(APPO, TINY, **script(*moves), self_play=True) as built:
        assert (built._loop.config.random_opening_moves, built._loop.config.gamma) == (6, 0.9)
        samples = [built._loop._samplers.collect(wait=True)[0] for _ in range(20)]
    batches = [fragments["default_policy"] for _, fragments in samples]
    first_seen = np.concatenate([each["obs"][0][each["first"], 0] for each in batches])
    assert set(first_seen) == set(range(7))
    assert {episode.length for sample, _ in samples for episode in sample.episodes} == {7}
    with trainer(APPO, TINY, env=KuhnPoker, self_play=True) as built:
        assert (built._loop.config.random_opening_moves, built._loop.config.gamma) == (0, 0.99)


def test_a_restore_keeps_the_snapshots_and_the_magnet_and_samplers_play_them(tmp_path):
    config = {**SELF_PLAY, "evaluation_interval": 1, "model": {"use_lstm": True}}
    with trainer(APPO, config) as first, trainer(APPO, config) as second:
        first.train()
        first.train()
        second.restore(first.save(str(tmp_path)))
        kept, restored = (each._loop.league.snapshots for each in (first, second))
        assert [each[:2] for each in kept] == [each[:2] for each in restored]
        magnets = [learner_of(each).magnet.flat_weights().tobytes() for each in (first, second)]
        assert magnets[0] == magnets[1] != weights(first)
        samples = [second._loop._samplers.collect(wait=True)[0][0] for _ in range(10)]
        assert sum(sample.other_episodes for sample in samples) > 0
        sampling = second.train()["rl"]["sampling"]
        assert (sampling["return_min"], sampling["return_max"]) == (0, 0)


def test_beside_self_play_the_training_metrics_and_evaluate_are_of_the_given_opponent(tmp_path):
    config = {**SELF_PLAY, "opponent": "tests.trainer.games:low", "evaluation_interval": 1}
    with trainer(APPO, config) as built:
        results = [built.train()["rl"] for _ in range(12)]
        built.save(str(tmp_path))
    for sampling in (result["sampling"] for result in results):
        assert sampling["loss_rate"] == 0
        assert sampling["return_mean"] == pytest.approx(sampling["win_rate"])
    assert results[-1]["sampling"]["episodes"] == pytest.approx(results[-1]["step"] / 2, rel=0.2)
    assert evaluated(tmp_path, ALLOW)["win_rate"] == 1


@pytest.mark.parametrize(("env", "warns"), [(games.Unequal, True), (Higher, False)])
def test_self_play_warns_of_a_game_that_is_no_contest(env, warns, warned):
    with trainer(env=env, self_play=True):
        assert any("no contest" in each for each in warned()) == warns


@pytest.mark.parametrize(("mean", "most", "warns"), [(0.15, 2, False), (0, 1, True)])
def test_a_win_rate_like_a_random_players_is_no_fault_if_the_stakes_vary(mean, most, warns):
    rates = {"win_rate": 0.5, "draw_rate": 0, "loss_rate": 0.5, "length_mean": 2, "rating": 0}
    games = {**rates, "return_mean": mean, "return_min": -most, "return_max": most}
    history = RunHistory()
    for n in range(1, 20):
        rl = {"step": n * 20_000, "evaluation": {**games, "episodes": 128 * n}}
        rl["step_zero"] = {"random": {**games, "episodes": 100}}
        history.add({"rl": rl}, Goal(), is_first=n == 1)
    if warns:
        assert ReturnVsBaseline.of(history).is_stuck(100_000, 100)
    else:
        with pytest.raises(CannotEvaluateError):
            ReturnVsBaseline.of(history)


def test_the_defaults_of_self_play_are_those_of_the_last_stage():
    short = [("a", {}), ("b", {"a": 1, "b": -1})]
    stages = [{"until": {"step": 1}}, {"env_config": {"moves": [("a", {})] * 5 + short}}]
    with trainer(APPO, TINY, **script(*short), self_play=True, curriculum=stages) as built:
        assert built._loop.config.random_opening_moves == 6
        assert [built.train()["stage"] for _ in range(2)] == [1, 2]


def test_a_seeded_run_of_self_play_repeats_itself_whether_it_is_watched_or_not(tmp_path, warned):
    config = {**SELF_PLAY, **MINIBATCHES, "env": Higher}
    with trainer(APPO, config) as plain, trainer(APPO, config) as watched:
        with attach(watched, logdir=tmp_path):
            for _ in range(3):
                plain.train()
                watched.train()
        assert (weights(plain), warned()) == (weights(watched), [])


@pytest.mark.parametrize(("kind", "base"), [(IMPALA, TINY), (APPO, MINIBATCHES)])
def test_an_update_of_self_play_replays_from_its_dump(kind, base, tmp_path):
    callbacks = default_callbacks(rules=[Rule("late", lambda update: update.number == 9, "dump")])
    config = {"env": KuhnPoker, "self_play": True, "lr": 0.01}
    with (
        trainer(kind, base, **config) as built,
        attach(built, logdir=tmp_path, callbacks=callbacks),
    ):
        for _ in range(3):
            built.train()
    again = replay(tmp_path)
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)


def test_self_play_in_stages_with_a_remote_sampler_and_two_towers(cluster):
    stages = [{"until": {"step": 500}}, {}]
    config = {**SELF_PLAY, **towers(2), "num_workers": 1, "curriculum": stages}
    with trainer(APPO, config, evaluation_interval=1) as built:
        results = [built.train() for _ in range(12)]
        samples = [each for _ in range(10) for each, _ in built._loop._samplers.collect(wait=True)]
    assert (results[0]["stage"], results[-1]["stage"]) == (1, 2)
    assert sum(sample.other_episodes for sample in samples) > 0  # Games against a snapshot.
    assert results[-1]["rl"]["evaluation"]["loss_rate"] < 0.1


@pytest.mark.parametrize(
    ("opponent", "outcome"), [(games.low, "win_rate"), ("tests.trainer.games:high", "draw_rate")]
)
def test_the_policy_learns_its_best_reply_to_a_function_from_both_seats(opponent, outcome):
    with trainer(env=Higher, opponent=opponent, lr=0.01) as built:
        rl = [built.train() for _ in range(15)][-1]["rl"]
    sampling = rl["sampling"]
    assert sampling[outcome] > 0.9
    assert sampling["return_mean"] == pytest.approx(sampling["win_rate"] - sampling["loss_rate"])
    assert sampling["agents"].keys() == {"a", "b"}
    assert "evaluation" not in rl


@pytest.fixture(scope="module")
def champion(tmp_path_factory):
    folder = tmp_path_factory.mktemp("champion")
    with trainer(APPO, SELF_PLAY, magnet_coeff=0, entropy_coeff=0) as built:
        for _ in range(12):
            built.train()
        built.save(str(folder))
    return folder


def test_a_frozen_checkpoint_plays_the_seat_that_is_mapped_to_it(champion):
    mapping = {"a": "opponent", "b": "main"}
    with trainer(env=Higher, opponent=champion, policy_mapping_fn=mapping, lr=0) as built:
        rl = built.train()["rl"]
    assert list(rl["learner"]) == ["main"]
    assert (rl["sampling"]["win_rate"], rl["sampling"]["loss_rate"]) == pytest.approx(
        (0, 0.5), abs=0.15
    )
    assert load_policy(champion).action_probabilities([0], action_masks=[0, 1, 1]) == pytest.approx(
        [0, 0, 1], abs=0.05
    )


def test_evaluate_and_export_play_against_an_opponent(champion, tmp_path):
    assert evaluated(champion)["loss_rate"] == 0
    assert evaluated(champion, "--opponent", "tests.trainer.games:low")["win_rate"] == 1
    assert evaluated(champion, "--opponent", champion)["draw_rate"] > 0.9
    done = command("evaluate", champion, ALLOW, "--baseline", "tests.trainer.games:low")
    assert "and loses 0.0%" in done.stdout
    assert "The policy is ahead in 100 episodes" in done.stdout
    pytest.importorskip("onnxruntime")
    done = command("export", champion, ALLOW, "-o", tmp_path / "p.onnx")
    assert "input action_mask" in done.stdout, done.output


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"self_play": True}, "self_play needs a PettingZoo environment"),
        ({"env": Higher, "opponent": "randon"}, 'randon does not exist.* It is "random"'),
        ({"env": Higher, "opponent": "tests.trainer.games:absent"}, "absent is not found"),
        (
            {"env": Higher, "opponent": games.illegal},
            "illegal has returned 0, which the action mask",
        ),
        ({"env": Higher, "opponent": lambda seen: 1.5}, r"1.5, which is not in Discrete\(3\)"),
        (
            {"env": Higher, "policy_mapping_fn": lambda a, episode: episode.id_},
            "Set map_each_episode",
        ),
        ({"policies": {"p": {"num_epochs": 2}}}, "In the policy p: num_epochs is the same for all"),
        ({"policies": {"p": {"gama": 1}}}, "In the policy p: There is no setting 'gama'.*'gamma'"),
    ],
)
def test_a_wrong_setting_is_named(config, message):
    with pytest.raises(ValueError, match=message), trainer(**config) as built:
        built.train()


def test_a_checkpoint_of_another_game_and_a_cooperative_game_are_refused(champion):
    class Together(Higher):
        def pay(self, action):
            return dict.fromkeys("ab", action)

    with pytest.raises(ValueError, match="all agents of env get the same return"):
        APPO(config={**SELF_PLAY, "env": Together})
    with pytest.raises(ValueError, match="opponent: The environment does not fit"):
        APPO(config={**TINY, "env": KuhnPoker, "opponent": champion})


def test_a_mapping_is_drawn_for_each_episode_and_its_agents_agree_on_the_episode():
    def crossed(agent, episode, **others):
        return "xy"[(episode.episode_id + (agent == "a")) % 2]

    pair = crew(a=(0, 0, 1, "box"), b=(0, 0, 10, "box"))
    for config, lineups in (
        ({"policy_mapping_fn": crossed, "map_each_episode": True}, {"xy", "yx"}),
        ({"policy_mapping_fn": {"a": ["x", "y"], "b": "y"}}, {"xy", "yy"}),
    ):
        with trainer(**pair, **config, policies=["x", "y"]) as built:
            assert built.train()["rl"]["learner"].keys() == {"x", "y"}
            episodes = built._loop.progress.recent
        assert {"".join(policy for policy, _ in e.policy_returns) for e in episodes} == lineups


def test_each_policy_has_its_own_settings_on_top_of_the_shared_ones(tmp_path):
    policies = {"a": {"lr": 0, "model": {"use_lstm": True}}, "b": {"gamma": 0.5}}
    pair = crew(a=(0, 2, 1, "box"), b=(0, 2, 10, "box"))
    with trainer(**pair, policies=policies, model={"fcnet_hiddens": [5]}) as built:
        rates = {p: each["learning_rate"] for p, each in built.train()["rl"]["learner"].items()}
        assert [learner_of(built, p).config.gamma for p in "ab"] == [0.99, 0.5]
        built.save(str(tmp_path))
    assert rates == pytest.approx({"a": 0, "b": 0.003})
    models = [load_policy(tmp_path, policy_id=p).module.model for p in "ab"]
    assert [(m.spec.architecture.hiddens, bool(m.state_size)) for m in models] == [
        ((5,), True),
        ((5,), False),
    ]


def test_a_rating_is_elos_and_stays_finite_after_only_wins():
    three_in_four = np.tile([1, 1, 1, 0], 5000)
    assert performance_rating(np.full(20_000, 50), three_in_four) == pytest.approx(
        50 + 190.85, abs=0.1
    )
    assert performance_rating(np.zeros(100), np.ones(100)) == pytest.approx(
        400 * math.log10(201), abs=0.1
    )
    # Three small wins and one large loss are no gain.
    games = [Episode(0, 1, margin=margin) for margin in (1, 1, 1, -3)]
    assert League().rating_from([(0, games)]) == pytest.approx(0, abs=0.1)


def test_the_snapshots_stay_spread_over_the_run_and_take_in_no_nan():
    league = League()
    for step in range(1, 201):
        league.add(
            Snapshot(step, 0, {"p": np.float32([math.nan if step == 200 else 0])}), [Episode(0, 1)]
        )
    steps = [each.step for each in league.snapshots]
    assert (len(steps), steps[0], steps[-1]) == (8, 1, 199)
    assert np.diff(steps).max() < 2 * 199 / 7


def test_the_best_checkpoint_is_the_latest_near_the_peak_rating(tmp_path):
    with trainer(APPO, SELF_PLAY, evaluation_interval=1) as built:
        for name, peak in (("early", -1000), ("late", -1000), ("collapsed", 5000)):
            built._loop.league.peak_rating = peak
            built.train()
            built.save(str(tmp_path / name))
    assert find_checkpoint(tmp_path).place.name == "late"


def test_the_benchmarks_judges_give_the_known_values():
    assert kuhn_exploitability(lambda seen: (0.5, 0.5)) == pytest.approx(0.458, abs=5e-4)
    # Kuhn's equilibrium: the chance to bet with each card, after no move, a pass, a bet, or both.
    bets = {(0, 0, 0, 0): (0, 0, 0), (1, 0, 0, 0): (1 / 3, 0, 1), (0, 1, 0, 0): (0, 1 / 3, 1)}
    bets[1, 0, 0, 1] = (0, 1 / 3, 1)

    def equilibrium(seen):
        bet = bets[tuple(seen[3:7])][seen[:3].argmax()]
        return 1 - bet, bet

    assert kuhn_exploitability(equilibrium) == pytest.approx(0, abs=1e-9)
    lost, played = lost_lines(lambda seen: seen["action_mask"].argmax(), begins=False)
    assert 0 < lost <= played
