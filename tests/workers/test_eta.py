from models.spl.job import Progress
from workers.jobs.eta import EtaEstimator


def estimate_eta(*reports):
    """Return the estimate after the last of `reports`, which are (time, progress) pairs."""
    estimator = EtaEstimator()
    return [estimator.estimate_remaining_seconds(progress, now) for now, progress in reports][-1]


def test_estimate_extrapolates_from_fraction():
    first_report = 100, Progress("calibrating", 0)
    assert estimate_eta(first_report) is None
    assert estimate_eta(first_report, (110, Progress("echoes", 0.25))) == 30


def test_estimate_extrapolates_from_steps_in_long_fit():
    estimate = estimate_eta(
        (0, Progress("calibrating", 0)),
        (5, Progress("fitting", 0.45, step=1, steps=10_011)),
        (6, Progress("fitting", 0.451, step=11, steps=10_011)),
    )
    assert estimate == 1000


def test_resuming_from_checkpoint_resets_baseline():
    reports = [
        (0, Progress("calibrating", 0)),
        (1, Progress("fitting", 0.7, 90, 100, resumed_from_step=90)),
        (11, Progress("fitting", 0.8, 100, 100, resumed_from_step=90)),
    ]
    assert estimate_eta(*reports[:2]) is None
    assert estimate_eta(*reports) == 20


def test_fit_has_no_estimate_until_steps_are_timed():
    reports = [
        (0, Progress("calibrating", 0)),
        (4, Progress("fitting", 0.45, step=0, steps=10_000)),
        (5, Progress("fitting", 0.45, step=1, steps=10_000)),
        (5.2, Progress("fitting", 0.451, step=2, steps=10_000)),
    ]
    assert [estimate_eta(*reports[:count]) for count in (2, 3, 4)] == [None] * 3
