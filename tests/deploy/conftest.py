import os
from functools import cache
from unittest import mock

import pytest

from service.settings import Settings, read_settings
from tests.deploy.chart import VALUES, Helm


@pytest.fixture(scope="session")
def helm(find_program, tmp_path_factory):
    return Helm(find_program("helm"), tmp_path_factory.mktemp("helm"))


@pytest.fixture(scope="session")
def render_values(helm):
    """A function that renders the chart with the entry of VALUES that has the given name."""
    return cache(lambda name: helm.render(VALUES[name]))


@pytest.fixture(scope="session")
def parse_settings():
    """A function that parses an environment into Settings and rejects unknown variables."""

    def parse_env(env):
        valid_names = {f"ECHOSWEEP_{name.upper()}" for name in Settings.model_fields}
        assert {name for name in env if name.startswith("ECHOSWEEP_")} <= valid_names
        with mock.patch.dict(os.environ, env):
            return read_settings()

    return parse_env
