"""Writes the manual's tables from the code: `make docs`.

A page marks a table with `<!-- table: NAME -->`, followed by its header. The rows are replaced.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rl_metrics_plugin.health.check import meaning_of
from rl_metrics_plugin.health.checks import BUILT_IN
from rl_metrics_plugin.health.invariants import OF_ENVIRONMENTS, OF_TRAINING, Invariant
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.sources import libraries, rllib_layouts
from rl_metrics_plugin.trainer import rllib_table as table
from rl_metrics_plugin.trainer.config import (
    APPOConfig,
    Config,
    EvaluationConfig,
    ModelConfig,
    key_of,
)
from rl_metrics_plugin.trainer.defaults import RECIPES

Rows = Iterator[Iterable[object]]

PAGES = sorted(Path(__file__).parent.rglob("*.md"))
MARKED = re.compile(r"(<!-- table: (.+) -->\n\n\|.*\n\|.*\n)(?:\|.*\n)*")


def code(*words: object) -> str:
    return ", ".join(f"`{word}`" for word in words)


def rllib_keys(rows: Any) -> Rows:
    for row in rows:
        yield code(row.name) if row.name else "none", code(*row.sources), row.when.value


def logged_tags() -> Rows:
    for library in (*libraries.LIBRARIES, libraries.WANDB):
        for row in library.tags:
            remarks = ", negated" if row.is_negated else ""
            remarks += f", only with `{row.only_with}`" if row.only_with else ""
            remarks += f", only without `{row.only_without}`" if row.only_without else ""
            yield library.name, code(row.tag), code(row.name) + remarks


def checks() -> Rows:
    for check in BUILT_IN:
        advice = " ".join(check.tips)
        threshold = f"{check.threshold:,}" if hasattr(check, "threshold") else ""
        yield (
            code(check.name),
            meaning_of(check()),
            threshold,
            check.patience,
            check.severity,
            advice,
        )


def invariants(rows: Iterable[Invariant]) -> Rows:
    for row in rows:
        yield (
            code(row.name),
            row.holds,
            *([code(*row.needs)] if rows is OF_TRAINING else [row.severity]),
            row.advice,
        )


def settings(kind: Any) -> Rows:
    for name, field in kind.model_fields.items():
        if name in kind.__annotations__:
            is_dict = isinstance(field.default, ModelConfig | EvaluationConfig)
            default = "{}" if is_dict else repr(field.default).replace("'", '"')
            yield code(key_of(kind, name)), code(default), field.description


def sizes() -> Rows:
    for (kind, network), numbers in RECIPES.items():
        yield "APPO" if kind is APPOConfig else "IMPALA", network, *map(code, numbers)


def all_tables() -> dict[str, list[Iterable[object]]]:
    tables: dict[str, Iterable[Iterable[object]]] = {"checks": checks(), "sizes": sizes()}
    for name in ("EPISODES", "POLICY_EPISODES", "LEARNER", "GRADIENTS"):
        tables[f"RLlib's {name.lower()}"] = rllib_keys(getattr(rllib_layouts, name))
    tables["invariants of environments"] = invariants(OF_ENVIRONMENTS)
    tables["invariants of training"] = invariants(OF_TRAINING)
    described = set()
    for group in schema.GROUPS:
        if group.metrics and group.metrics not in described:
            described.add(group.metrics)
            tables[f"metrics of {group.path.replace('>', '').replace('<', '')}"] = [
                (code(metric.name), metric.meaning) for metric in group.metrics
            ]
    for kind in (Config, APPOConfig, ModelConfig, EvaluationConfig):
        tables[kind.__name__] = settings(kind)
    tables["logged tags"] = logged_tags()
    tables["spellings"] = [map(code, pair) for pair in table.SPELLINGS.items()]
    tables["renamed"] = [map(code, pair) for pair in table.RENAMED.items()]
    tables["without effect"] = [
        (topic, code(*keys.split())) for topic, keys in table.WITHOUT_EFFECT.items()
    ]
    tables["unsupported"] = [
        (code(*row.keys.split()), code(*row.usual), row.instead) for row in table.UNSUPPORTED
    ]
    return {name: list(rows) for name, rows in tables.items()}


def as_markdown(rows: Iterable[Iterable[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def with_tables(page: str) -> str:
    tables = all_tables()
    return MARKED.sub(lambda match: match[1] + as_markdown(tables[match[2]]), page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text()))
