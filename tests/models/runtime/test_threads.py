"""The default thread count."""

import numba
import pytest

from models.runtime.threads import configure_threads, count_usable_cores


@pytest.mark.parametrize(
    ("cgroup_files", "has_quota"),
    [
        ({}, False),
        ({"cpu.max": "max 100000\n"}, False),
        ({"cpu.max": "50000 100000\n"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
    ],
)
def test_cgroup_quota_limits_the_core_count(tmp_path, cgroup_files, has_quota):
    (tmp_path / "cpu").mkdir()
    for filename, text in cgroup_files.items():
        (tmp_path / filename).write_text(text)
    assert count_usable_cores(tmp_path) == (1 if has_quota else numba.config.NUMBA_NUM_THREADS)


@pytest.mark.parametrize(("value", "expected"), [("1,2", 1), ("0", None), ("-1", None), ("", None)])
def test_any_omp_num_threads_gives_a_valid_thread_count(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert configure_threads() == (expected or count_usable_cores())
