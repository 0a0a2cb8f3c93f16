"""Marks for single cases of a parametrized test. `setup.cfg` says what each marker means."""

import pytest


def matrix(*values, id=None):
    """A case that only `make test-all` runs. Leave at least one case of each test unmarked."""
    return pytest.param(*values, id=id, marks=pytest.mark.matrix)
