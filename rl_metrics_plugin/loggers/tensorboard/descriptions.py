"""Provides the text that TensorBoard shows behind the info icon of each of our charts."""

import html
import re

from rl_metrics_plugin.metrics import schema

_AT_A_GLANCE = {
    "at_a_glance/1_return": "Is it learning? The mean return of recent training episodes.",
    "at_a_glance/2_warnings": (
        "Is it healthy? The checks and rules that have fired so far. If this is not 0, read"
        " health/notes in the Text tab."
    ),
    "at_a_glance/3_random_return": "The mean return of a random policy. The return should pass it.",
}


def description_of(tag: str, declared: schema.Declared = ()) -> str:
    """Describe a tag from the table of metrics. A tag that is not ours gets no description."""
    if (row := schema.find(tag, declared)) is None:
        return _AT_A_GLANCE.get(tag, "")
    group, meaning = row[0], row[1].meaning.rstrip(".")
    if group in declared:  # TensorBoard would read a user's text as Markdown and HTML.
        meaning = re.sub(r"[\\`*_\[\]#]", r"\\\g<0>", html.escape(meaning, quote=False))
    return " ".join(f"{text[:1].upper()}{text[1:]}." for text in (meaning, group.context) if text)
