"""What import-linter cannot see: imports by a string, and the use of private names."""

import ast
import re
from pathlib import Path

import pytest

import rl_metrics_plugin

PACKAGE = Path(rl_metrics_plugin.__file__).parent
BUILT_IN_EXTENSIONS = [
    *PACKAGE.glob("health/checks/*.py"),
    *(PACKAGE / f"updates/{name}.py" for name in ("batches", "gradients", "plasticity")),
    *(
        PACKAGE / f"loggers/{name}.py"
        for name in ("console", "csv", "events", "tensorboard/writer")
    ),
]


def test_only_the_public_names_and_a_users_environment_are_imported_by_a_string():
    files = sorted(PACKAGE.rglob("*.py"))
    importing = [file for file in files if re.search(r"import_module|__import__", file.read_text())]
    assert importing == [PACKAGE / "__init__.py", PACKAGE / "trainer/envs/source.py"]


@pytest.mark.parametrize("file", BUILT_IN_EXTENSIONS, ids=lambda file: file.stem)
def test_a_built_in_extension_uses_no_private_name_of_another_module(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in attributes}
    used |= {node.name for node in nodes if isinstance(node, ast.alias)}
    assert [name for name in used - own if re.match("_[^_]", name)] == []
