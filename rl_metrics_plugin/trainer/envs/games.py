"""Steps PettingZoo environments in which the players change: by turns, by episodes, or by seats.

A seat is an agent. In an episode with an opponent, the seats go round, and the opponent has all but
one of them.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.action_masks import find_mask, stack_masks
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode, mean_info, numbers_in
from rl_metrics_plugin.trainer.envs import tables
from rl_metrics_plugin.trainer.envs.scripted import RandomOpponent
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.envs.spaces import action_at
from rl_metrics_plugin.trainer.envs.tables import Notice
from rl_metrics_plugin.trainer.envs.turns import OPPONENT, Opponent, Turn


class Consequence(NamedTuple):
    """What has followed from the last action of one sequence, now that it is all known."""

    sequence: int
    reward: float
    has_ended: bool
    final_observation: list[Array] | None  # If the episode was truncated.


class TurnSlots:
    """Implements `PolicySlots`, with a row only for each sequence that has to act."""

    final_observations: dict[int, list[Array]] | None = None

    def __init__(
        self, envs: Sequence[Any], agents: list[Hashable], policy: str, source: EnvSource
    ) -> None:
        env = envs[0]
        shared = tables.shared_spaces(env, agents, policy)
        self.observation_space, self.action_space = shared
        self.reader = tables.reader_for(env, self.observation_space, source.reading)
        if source.draw_policy:  # It may yet draw this policy for any agent that fits.
            agents = [each for each in env.possible_agents if tables.spaces_of(env, each) == shared]
        places = [(index, agent) for index in range(len(envs)) for agent in agents]
        self.sequences = {place: sequence for sequence, place in enumerate(places)}
        self.environments = np.array([index for index, _ in places])
        self.clear()

    def clear(self) -> None:
        self._turns: list[Turn] = []
        self.consequences: list[Consequence] = []

    def add_turn(self, turn: Turn) -> None:
        if (turn.environment, turn.agent) not in self.sequences:
            raise ValueError(f"The spaces of {turn.agent!r} do not fit the policy {turn.policy!r}.")
        self._turns.append(turn)

    def add_consequence(self, index: int, env: Any, notice: Notice) -> None:
        final = None
        if notice.has_left and not notice.is_terminal:
            state = env.state() if self.reader.has_state else None
            final = self.reader.flatten(notice.observation, state)
        sequence = self.sequences[index, notice.agent]
        self.consequences.append(Consequence(sequence, notice.reward, notice.has_left, final))

    def stack_turns(self) -> None:
        """Turn all that has been added into rows."""
        turns = self._turns
        places = [self.sequences[turn.environment, turn.agent] for turn in turns]
        self.active: Array | None = np.array(places, np.int64)
        self.first = np.array([turn.is_first for turn in turns], bool)
        self.ended = np.zeros(len(turns), bool)
        states = [turn.env.state() for turn in turns] if self.reader.has_state else []
        observations = [turn.observation for turn in turns]
        self.observations = self.reader.stack(observations, states) if turns else []
        masks = (find_mask(turn.observation, turn.info) for turn in turns)
        self.masks = stack_masks(masks, self.action_space)

    def turns(self) -> Sequence[Turn | None]:
        return self._turns


@dataclass
class _Game:
    """One episode, while it is played."""

    policies: Mapping[Hashable, str]
    opponent: Opponent | None
    own_agents: set[Hashable]  # Those that the opponent does not play.
    opening_moves: int  # These are made at random, and nobody learns from them.
    length: int = 0
    returns: dict[Hashable, float] = field(default_factory=dict)
    waiting: set[Hashable] = field(default_factory=set)  # Each has acted, and not left.
    last_infos: list[dict[str, float]] = field(default_factory=list)

    def as_episode(self, *, is_over: bool) -> Episode:
        own = {agent: total for agent, total in self.returns.items() if agent in self.own_agents}
        theirs = [total for agent, total in self.returns.items() if agent not in own]
        margin = fmean(own.values()) - fmean(theirs) if is_over and own and theirs else None
        by_agent = [(str(agent), self.policies[agent], total) for agent, total in own.items()]
        by_policy = [entry[1:] for entry in by_agent]
        info = mean_info(self.last_infos)
        return Episode(sum(own.values()), self.length, by_policy, info, by_agent, margin)


class Games:
    """Implements `BatchedEnv`. A step makes one move in each environment, whoever's it is.

    The rewards of an action are known only when its agent is next asked to act, or leaves. So they
    are in the `consequences` of the slots, and `step` returns none.
    """

    def __init__(self, envs: Sequence[Any], source: EnvSource) -> None:
        kind = tables.TurnBasedTable if tables.is_turn_based(envs[0]) else tables.ParallelTable
        self._tables = [kind(env) for env in envs]
        self._source = source
        self.count = len(envs)
        agents = tables.possible_agents_of(envs[0])
        self._choices = {agent: source.policies_of(agent) for agent in agents}
        policies = {policy: None for choices in self._choices.values() for policy in choices}
        self._has_fixed_seats = source.opponent is not None and OPPONENT in policies
        if self._has_fixed_seats:
            del policies[OPPONENT]
        self.slots = {
            policy: TurnSlots(
                envs, [a for a in agents if policy in self._choices[a]], policy, source
            )
            for policy in policies
        }

    def reset(self, seed: int) -> None:
        new_opponent = self._source.opponent
        self.given_opponent = new_opponent(seed) if new_opponent else None
        # Each episode draws from these. With None, the policies play all agents.
        self.opponents: Sequence[Opponent | None] = [self.given_opponent]
        # A mean over games against several kinds of opponent would follow their changing mix. So
        # `take_finished` has only those against the given one, and the others are merely counted.
        self.other_episodes = 0
        self.random_opening_moves = 0  # The most with which a game without an opponent begins.
        self._opener = RandomOpponent(seed)
        self._rng = np.random.default_rng([seed, 2])
        self.steps = 0
        self._finished: list[tuple[int, Episode]] = []
        self._games: dict[int, _Game] = {}
        self._rounds = [seed + index for index in range(self.count)]
        self._clear_turns()
        for index in range(self.count):
            self._begin(index, seed + index)
        for slots in self.slots.values():
            slots.stack_turns()

    def step(self, actions: Mapping[str, Any]) -> dict[str, tuple[Array, Array]]:
        moves: list[dict[Hashable, Any]] = [{} for _ in self._tables]
        for policy, slots in self.slots.items():
            for row, turn in enumerate(filter(None, slots.turns())):
                moves[turn.environment][turn.agent] = action_at(actions[policy], row)
        for opponent, turns in self._opponents_turns.items():
            for turn, action in zip(turns, opponent.act(turns), strict=True):
                moves[turn.environment][turn.agent] = action
        self._clear_turns()
        for index, move in enumerate(moves):
            if move:
                self.steps += 1
                self._games[index].length += 1
                self._take_in(index, self._tables[index].play(move))
            else:  # Its episode has ended with the step before.
                self._begin(index, None)
        for slots in self.slots.values():
            slots.stack_turns()
        return {}

    def _clear_turns(self) -> None:
        self._opponents_turns: dict[Opponent, list[Turn]] = defaultdict(list)
        for slots in self.slots.values():
            slots.clear()

    def _begin(self, index: int, seed: int | None) -> None:
        table = self._tables[index]
        notices = table.reset(seed)
        present = list(table.env.agents)
        if not present:
            raise ValueError("The environment has no agent that can act after its reset.")
        policies = self._draw_policies(index)
        opponent = self._draw(self.opponents)
        if self._has_fixed_seats:
            own_agents = {agent for agent, policy in policies.items() if policy != OPPONENT}
        elif opponent:
            own_agents = {present[self._rounds[index] % len(present)]}
        else:
            own_agents = set(policies)
        self._rounds[index] += 1
        opening_moves = 0 if opponent else self._draw(range(self.random_opening_moves + 1))
        self._games[index] = _Game(policies, opponent, own_agents, opening_moves)
        self._take_in(index, notices)

    def _draw_policies(self, index: int) -> dict[Hashable, str]:
        draw_policy = self._source.draw_policy
        if draw_policy is None:
            return {agent: self._draw(choices) for agent, choices in self._choices.items()}
        episode_id = int(self._rng.integers(2**31))
        return {agent: draw_policy(agent, episode_id) for agent in self._choices}

    def _draw(self, choices: Sequence[Any]) -> Any:
        return choices[int(self._rng.integers(len(choices))) if len(choices) > 1 else 0]

    def _take_in(self, index: int, notices: Sequence[Notice]) -> None:
        game = self._games[index]
        env = self._tables[index].env
        for notice in notices:
            agent = notice.agent
            if agent not in game.policies:
                raise ValueError(f"The agent {agent!r} is not among the env's possible_agents.")
            policy = game.policies[agent]
            is_own = agent in game.own_agents
            has_acted = agent in game.waiting
            game.returns[agent] = game.returns.get(agent, 0.0) + notice.reward
            if is_own and has_acted:
                self.slots[policy].add_consequence(index, env, notice)
            if notice.has_left:
                game.waiting.discard(agent)
                if is_own:
                    game.last_infos.append(numbers_in(notice.info or {}))
                continue
            turn = Turn(index, agent, policy, notice.observation, notice.info, env, not has_acted)
            if game.length < game.opening_moves:
                self._opponents_turns[self._opener].append(turn)
                continue
            game.waiting.add(agent)
            if is_own:
                self.slots[policy].add_turn(turn)
            else:
                assert game.opponent
                self._opponents_turns[game.opponent].append(turn)
        if all(notice.has_left for notice in notices):
            if game.waiting:
                raise ValueError(
                    f"The agents {sorted(map(str, game.waiting))} have left env.agents before their"
                    " turn, so their last rewards are lost. Remove an agent only in its step(None)."
                )
            if game.opponent is self.given_opponent:
                self._finished.append((index, game.as_episode(is_over=True)))
            else:
                self.other_episodes += 1

    @property
    def has_mask_in_first_turn(self) -> bool:
        """Whether anyone who has to act right after `reset` has an action mask."""
        theirs = (turn for turns in self._opponents_turns.values() for turn in turns)
        has_own = any(slots.masks is not None for slots in self.slots.values())
        return has_own or any(find_mask(t.observation, t.info) is not None for t in theirs)

    def running_episode(self, index: int) -> Episode:
        return self._games[index].as_episode(is_over=False)

    def take_finished(self) -> list[tuple[int, Episode]]:
        finished = self._finished
        self._finished = []
        return finished

    def close(self) -> None:
        for table in self._tables:
            table.env.close()
