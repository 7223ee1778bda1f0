"""Fallback between engine candidates."""

import pytest
import torch

from models.errors import EngineError
from models.runtime.fallback import Candidate, create_with_fallback


def make_candidate(name, error=None):
    def create_engine():
        if error is not None:
            raise error
        return name

    return Candidate(name, torch.device("cpu"), create_engine)


def test_first_working_candidate_is_used_and_earlier_failures_are_logged(caplog):
    candidates = [make_candidate("a", OSError("no compiler")), *map(make_candidate, "bc")]
    assert create_with_fallback(candidates, allow_fallback=True) == "b"
    assert caplog.messages == [
        "the a engine failed on cpu (no compiler); using the b engine on cpu"
    ]


def test_error_lists_every_failure():
    candidates = [make_candidate("a", EngineError("mismatch")), make_candidate("b", MemoryError())]
    with pytest.raises(EngineError, match=r"a engine .*mismatch.*b engine .*MemoryError"):
        create_with_fallback(candidates, allow_fallback=True)


@pytest.mark.parametrize(
    ("error", "message"),
    [(EngineError("mismatch"), "^mismatch$"), (OSError("no compiler"), "a engine .*no compiler")],
)
def test_first_failure_is_raised_when_fallback_is_not_allowed(error, message):
    with pytest.raises(EngineError, match=message):
        create_with_fallback(
            [make_candidate("a", error), make_candidate("b")], allow_fallback=False
        )
