"""Gives the rollouts of an environment that resets at once the form of all other rollouts.

The learner expects a row for each episode's final observation, which it bootstraps from. Such an
environment spends no step on that row, and cannot pause one column while the others go on. So the
rows are inserted afterwards, and each column is cut into fragments at its own pace.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rl_metrics_plugin.common.nested import Array

from ..data.fragment import Fragment, concatenate

Finals = Mapping[int, list[Array]]  # The final observations of one step, by column.


class FinalRowInserter:
    """Holds the rows of each column that do not fill a fragment yet."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._pending: dict[int, Fragment[Array]] = {}

    def fragments(
        self, recorded: Fragment[Array], states: Array, finals: Sequence[Finals]
    ) -> Fragment[Array]:
        """Take in T steps, and return the columns that are now complete. There may be none.

        `states` [T + 1, B, size] are the LSTM's before each observation.
        """
        rows, complete = _by_row(recorded, states), [recorded.columns(0, 0)]
        for column in range(recorded.num_columns):
            own = _with_final_rows(
                rows.columns(column, column + 1), states[:, column], [f.get(column) for f in finals]
            )
            if column in self._pending:
                own = self._pending[column].joined_in_time(own)
            while len(own.first) > self._length:
                complete.append(self._first_fragment(own))
                own = own.map(lambda array: array[self._length :])
            self._pending[column] = own
        return concatenate(complete)

    def _first_fragment(self, rows: Fragment[Array]) -> Fragment[Array]:
        steps = rows.map(lambda array: array[: self._length])
        return replace(
            steps,
            observations=[leaf[: self._length + 1] for leaf in rows.observations],
            first=rows.first[: self._length + 1],
            state=rows.state[:1],
            version=rows.version[:1],
            fresh=rows.fresh[:1],
            source=rows.source[0].T,
        )


def _by_row(recorded: Fragment[Array], states: Array) -> Fragment[Array]:
    """Give every array of a fragment exactly one row for each step."""
    length = len(recorded.rewards)
    source = recorded.source.T[None].repeat(length, 0)
    source[..., 2] += np.arange(length)[:, None]
    return replace(
        recorded,
        observations=[leaf[:-1] for leaf in recorded.observations],
        first=recorded.first[:-1],
        state=states[:-1],
        version=recorded.version.repeat(length, 0),
        fresh=recorded.fresh.repeat(length, 0),
        source=source,
    )


def _with_final_rows(
    column: Fragment[Array], states: Array, finals: Sequence[list[Array] | None]
) -> Fragment[Array]:
    """Repeat each step that ends an episode, and turn the copy into the final observation's row."""
    steps = np.repeat(np.arange(len(finals)), [1 if final is None else 2 for final in finals])
    rows = column.map(lambda array: array[steps] if len(array) else array)
    for row in np.flatnonzero(steps[1:] == steps[:-1]) + 1:
        for leaf, final in zip(rows.observations, finals[steps[row]] or (), strict=True):
            leaf[row] = final
        rows.state[row] = states[steps[row] + 1]
        rows.source[row, :, 2] += 1
        for array in (rows.first, rows.outputs, rows.rewards, rows.terminated, rows.ended):
            array[row] = 0
    return rows
