"""The checkpoint identity, which must remain equal to that of format version 1."""

from dataclasses import fields, replace

import pytest

from models.spl.checkpoint import compute_checkpoint_identity, format_settings_identity
from models.spl.job import ignore_progress
from models.spl.settings import ReconstructionSettings

CUSTOM_SETTINGS = ReconstructionSettings(
    steps=40,
    seed=7,
    cycles=6000,
    dead_time_s=1.1e-8,
    pose_axes="opengl",
    invert_poses=True,
    first_photon=False,
    heads=1,
    localisation=0.1,
    partition=0,
)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            ReconstructionSettings(),
            "9 3421780262 Settings(steps=None, seed=0, cycles=None, dead_time_s=None, "
            "pose_axes='opencv', invert_poses=False, first_photon=True, heads=2, "
            "localisation=0.05, partition=0.05)",
        ),
        (
            CUSTOM_SETTINGS,
            "9 3421780262 Settings(steps=40, seed=7, cycles=6000, dead_time_s=1.1e-08, "
            "pose_axes='opengl', invert_poses=True, first_photon=False, heads=1, "
            "localisation=0.1, partition=0)",
        ),
    ],
    ids=["default", "custom"],
)
def test_identity_matches_format_version_1(tmp_path, settings, expected):
    path = tmp_path / "capture.npz"
    path.write_bytes(b"123456789")  # The standard CRC-32 check input.
    assert compute_checkpoint_identity(path, settings, ignore_progress) == expected


@pytest.mark.parametrize("name", [field.name for field in fields(ReconstructionSettings)])
def test_every_setting_affects_the_identity(name):
    defaults = ReconstructionSettings()
    modified = replace(defaults, **{name: getattr(CUSTOM_SETTINGS, name)})
    assert format_settings_identity(modified) != format_settings_identity(defaults)
