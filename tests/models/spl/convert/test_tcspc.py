"""Conversion of PicoQuant and Becker & Hickl files, written by their reader libraries."""

import numpy as np
import ptufile
import pytest
import sdtfile

from models.errors import InputError
from models.spl.convert import tcspc
from tests.models.spl.capture_files import convert_and_read, make_counts

HISTOGRAMS = make_counts((2, 3, 4, 32)) + 1
BIN_WIDTH_S = 2.5e-10
WRITERS = {
    "a.ptu": lambda path, counts: ptufile.imwrite(path, counts, 32 * BIN_WIDTH_S, BIN_WIDTH_S),
    "a.sdt": lambda path, counts: sdtfile.sdtwrite(path, counts, 32 * BIN_WIDTH_S),
}


@pytest.mark.parametrize("name", WRITERS)
def test_scan_round_trips_with_its_bin_width(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tcspc, "PTU_BLOCK_BINS", 256)
    WRITERS[name](tmp_path / name, HISTOGRAMS[0])
    _, capture, actual = convert_and_read(tmp_path / name, fov_deg=[60])
    np.testing.assert_array_equal(actual, HISTOGRAMS[:1])
    assert capture.header.bin_width_s == pytest.approx(BIN_WIDTH_S, rel=1e-6, abs=0)


def test_ptu_frames_are_summed_and_a_channel_is_required(tmp_path):
    path = tmp_path / "a.ptu"
    WRITERS["a.ptu"](path, np.stack([HISTOGRAMS[::-1] + 1, HISTOGRAMS], axis=3))
    for channel in (None, 2):
        with pytest.raises(InputError, match=r"2 channels.*--channel"):
            convert_and_read(path, fov_deg=[60], channel=channel)
    result, _, actual = convert_and_read(path, fov_deg=[60], channel=1)
    np.testing.assert_array_equal(actual[0], HISTOGRAMS.sum(0))
    assert "summed the 2 frames" in result.warnings[0]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("truncated_length", [0, 10, 300, -100])
def test_truncated_scan_is_rejected(tmp_path, name, truncated_length):
    WRITERS[name](path := tmp_path / name, HISTOGRAMS[0])
    path.write_bytes(path.read_bytes()[:truncated_length])
    with pytest.raises(InputError, match=f"{name}.*corrupt or truncated"):
        convert_and_read(path, fov_deg=[60])


def test_unknown_binary_format_lists_the_supported_formats(tmp_path):
    (tmp_path / "a.phu").write_bytes(b"PQHISTO\0" + bytes(100))
    with pytest.raises(InputError, match=r"not in a supported format.*\.ptu"):
        convert_and_read(tmp_path / "a.phu", fov_deg=[60])
