"""Users pin the bundled model as `starter@digest`, so only retraining may change its digest."""

import json

from tests.contracts import samples


def test_starter_keeps_digest():
    output = samples.run_command("inspect", samples.SCAN, "--json", "--model", "starter")
    assert json.loads(output)["model"] == "starter@98f75a725a6586c0"
