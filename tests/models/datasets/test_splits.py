"""Frame discovery and data set splits."""

from pathlib import Path

import pytest

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.datasets.classes import SEMANTIC_POSS
from models.datasets.semantic_kitti import Frame, find_frames
from models.datasets.splits import format_split, split_frames
from models.errors import InputError


def make_frames(**counts):
    return [
        Frame(Path(f"{name[1:]}/velodyne/{n}.bin"), str(n), n, Path("labels"), Path(name))
        for name, count in counts.items()
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("counts", "scheme", "specified", "expected"),
    [
        ({"s00": 2, "s08": 2, "s09": 2}, SEMANTIC_KITTI, (None, None), ("00,09", "08")),
        ({"s00": 2, "s02": 2, "s03": 2}, SEMANTIC_POSS, (None, None), ("00,03", "02")),
        ({"s00": 2, "s01": 2}, SEMANTIC_KITTI, (None, None), ("00", "01")),
        ({"s00": 100}, SEMANTIC_KITTI, (None, None), ("00:0-74", "00:80-99")),
        ({"s00": 9, "s01": 2}, SEMANTIC_KITTI, (None, "0:6-"), ("00:0-5,01", "00:6-8")),
        ({"s00": 9}, SEMANTIC_KITTI, (None, "0:4-5"), ("00:0-3,00:6-8", "00:4-5")),
        ({"s00": 2, "s08": 2}, SEMANTIC_KITTI, ("all", None), ("00,08", "none")),
        ({"s00": 2, "s08": 2}, SEMANTIC_KITTI, (None, "none"), ("00,08", "none")),
    ],
)
def test_splits_are_sequences_or_frame_ranges(counts, scheme, specified, expected):
    frames = make_frames(**counts)
    assert (
        tuple(format_split(s, frames) for s in split_frames(frames, scheme, *specified)) == expected
    )


def test_splits_that_overlap_or_match_nothing_are_rejected():
    frames = make_frames(s00=10)
    with pytest.raises(InputError, match="overlap in 00:4-5"):
        split_frames(frames, SEMANTIC_KITTI, "00:0-5", "00:4-9")
    with pytest.raises(InputError, match="no scan matches '03'"):
        split_frames(frames, SEMANTIC_KITTI, None, "03")


def test_scans_are_found_in_time_order_and_none_is_an_error(tmp_path):
    with pytest.raises(InputError, match="contains no scans"):
        find_frames([tmp_path])
    directory = tmp_path / "bin/dataset/sequences/a/velodyne"
    directory.mkdir(parents=True)
    for name in ("10.pcd", "9.pcd", "._9.pcd", "Thumbs.db"):
        (directory / name).touch()
    assert [frame.number for frame in find_frames([tmp_path / "bin"])] == [9, 10]
