import pytest
from typer.testing import CliRunner

from models.errors import EchosweepError
from models.js3c.serialisation.manifest import STARTER_DIRECTORY
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from service.cli.main import create_app


@pytest.fixture(scope="session")
def segmenter():
    return Segmenter(STARTER_DIRECTORY, RuntimeOptions(precision="fp32", device="cpu"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A function that runs a command in `tmp_path`, checks its status and returns its output."""
    monkeypatch.chdir(tmp_path)
    app = create_app()

    def run_command(command, fails=False):
        result = CliRunner().invoke(app, command.split())
        if result.exception and not (fails and isinstance(result.exception, EchosweepError)):
            raise AssertionError(result.output) from result.exception
        assert bool(result.exit_code) == fails, result.output
        return result.output + str(result.exception or "")

    return run_command
