"""Conversion of ADS6311 text files, and parsing of their sidecar files."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import InputError
from models.spl.convert import sources
from models.spl.convert.converter import convert_capture
from models.spl.convert.options import ConversionOptions
from models.spl.convert.sidecars import read_lens, read_poses, read_range_offset, read_response
from tests.models.spl.capture_files import (
    format_pose_json,
    format_table,
    make_counts,
    make_poses,
    read_capture_file,
    run_command,
)

HISTOGRAMS = make_counts((3, 3, 4, 40))
HISTOGRAMS[..., 20:23] += np.array([1500, 2000, 1500], np.uint16)
PIXEL_LINES = HISTOGRAMS[0].reshape(12, 40)
FILE_NAMES = [f"RawDataHistogramMap_frame_0_{timestamp}.txt" for timestamp in (98, 99, 100)]
OFFSET = np.array([0.125, -0.25, 1000, 0.5, 0, 10, 0.75, 1.125, -0.005, 0.2, 0.3, 0.4])
DEAD_PIXEL_MASK = OFFSET.reshape(3, 4) >= 10
CONFIG = """\
p1: {fx: 5, fy: 5.5, cx: 1.5, cy: 1, k1: -0.25, k2: 5e-2, p1: 0.001, p2: 0}
p2: {fx: 6, fy: 6.5, cx: 1.5, cy: 1, k1: -0.2, k2: 0.04, p1: 0, p2: 0.002}
"""


def make_gaussian_response(sigma_ps):
    times_ps = np.arange(-9000, 9001, 50)
    return np.column_stack(
        [times_ps, np.exp(-0.5 * (times_ps / sigma_ps) ** 2) - 1e-4, 0 * times_ps]
    )


@pytest.fixture
def scene_directory(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "scene").mkdir()
    for name, view in zip(FILE_NAMES, HISTOGRAMS, strict=True):
        (tmp_path / "scene" / name).write_text(format_table(view.reshape(12, 40), end=" \r\n"))
    (tmp_path / "config/config.yaml").write_text(CONFIG)
    (tmp_path / "config/offset.txt").write_text(format_table(OFFSET[:, None]))
    (tmp_path / "config/IRF_global.csv").write_text(
        "t_ps,irf,irf_std\n" + format_table(make_gaussian_response(900), ",")
    )
    frame_paths = [f"C:\\data\\{FILE_NAMES[2]}", f"./{FILE_NAMES[0][:-4]}", FILE_NAMES[1]]
    (tmp_path / "scene/transforms.json").write_text(
        format_pose_json(frame_paths, make_poses(3)[[2, 0, 1]])
    )
    return tmp_path / "scene"


def convert_and_read(*inputs, **options):
    output_path = inputs[0].parent / "out.npz"
    result = convert_capture(
        inputs, output_path, ConversionOptions(**{"rows": 3, "columns": 4, "lens": "p2"} | options)
    )
    return result, *read_capture_file(output_path)


def test_sensor_directory_is_converted_with_its_sidecars(scene_directory):
    output_path = scene_directory / "out.npz"
    stderr = run_command(
        "convert", scene_directory, "-o", output_path, "--rows", 3, "--columns", 4, "--lens", "p1"
    ).stderr
    capture, actual = read_capture_file(output_path)
    header = capture.header
    np.testing.assert_array_equal(actual, HISTOGRAMS[[2, 0, 1]] * ~DEAD_PIXEL_MASK[..., None])
    np.testing.assert_allclose(header.poses, make_poses(3)[[2, 0, 1]], atol=1e-12)
    np.testing.assert_array_equal(capture.range_offset, OFFSET.reshape(3, 4) * ~DEAD_PIXEL_MASK)
    assert header.intrinsics.tolist() == [[5, 0, 1.5], [0, 5.5, 1], [0, 0, 1]]
    assert header.distortion.tolist() == [-0.25, 0.05, 0.001, 0, 0]
    assert (header.bin_width_s, header.zero_bin) == (7.5e-10, 17)
    assert "assumed the ADS6311's --zero-bin 17" in stderr and "offset.txt" in stderr
    bins = np.arange(len(header.response)) - header.response.argmax()
    assert header.response @ bins**2 == pytest.approx(1.2**2 + 1 / 12, rel=0.02)


def test_poses_are_matched_to_files_by_name(scene_directory):
    _, capture, _ = convert_and_read(
        scene_directory / FILE_NAMES[1], scene_directory / FILE_NAMES[2]
    )
    np.testing.assert_allclose(capture.header.poses, make_poses(3)[1:], atol=1e-12)
    (scene_directory / "transforms.json").write_text(
        format_pose_json(FILE_NAMES[:2], make_poses(2))
    )
    result, _, actual = convert_and_read(scene_directory)
    assert len(actual) == 2 and any("skipped 1 files" in warning for warning in result.warnings)
    with pytest.raises(InputError, match=f"no frame .* {FILE_NAMES[2]}"):
        convert_and_read(scene_directory / FILE_NAMES[1], scene_directory / FILE_NAMES[2])
    (scene_directory / FILE_NAMES[0]).unlink()
    with pytest.raises(InputError, match="no such histogram file"):
        convert_and_read(scene_directory)


def test_ambiguous_sidecars_require_a_flag(scene_directory):
    with pytest.raises(InputError, match=r"'p1' with fx 5; 'p2' with fx 6.*--lens"):
        convert_and_read(scene_directory, lens=None)
    (scene_directory / "test.json").write_text(format_pose_json(FILE_NAMES[:1], make_poses(1)))
    with pytest.raises(InputError, match=r"test\.json and transforms\.json.*--poses"):
        convert_and_read(scene_directory)


def test_narrow_response_is_used_only_when_requested(scene_directory):
    path = scene_directory.parent / "config/IRF_global.csv"
    path.write_text("t_ps,irf,irf_std\n" + format_table(make_gaussian_response(200), ","))
    result, capture, _ = convert_and_read(scene_directory)
    assert capture.header.response is None
    assert any("1 bins wide and the echoes are 3" in warning for warning in result.warnings)
    assert convert_and_read(scene_directory, response=path)[1].header.response.max() > 0.9


def prepend_index_column(rows):
    return np.column_stack([np.arange(len(rows)), rows])


NUMERIC_HEADER = ",".join(map(str, range(40))) + "\n"
TEXT_VARIANTS = {
    "bom and cr line endings": "\ufeff" + format_table(PIXEL_LINES, end="\r"),
    "no final line ending": format_table(PIXEL_LINES).rstrip(),
    "dos eof marker": format_table(PIXEL_LINES, end="\r\n") + "\x1a",
    "blank lines": "\n" + format_table(PIXEL_LINES, end="\n\n"),
    "titles and comments": "Frame 0\nsaved 2024-05-03\n"
    + format_table(PIXEL_LINES, end="\n# note\n"),
    "aligned": format_table(PIXEL_LINES, format_cell="{:6d}".format),
    "tabs": format_table(PIXEL_LINES, "\t", "\t\n"),
    "commas and spaces": format_table(PIXEL_LINES, ", "),
    "spreadsheet": "sep=;\n" + format_table(PIXEL_LINES, ";", ";;\n") + ";" * 41,
    "quoted": format_table(PIXEL_LINES, ",", format_cell='"{}"'.format),
    "savetxt": format_table(PIXEL_LINES, format_cell="{:.18e}".format),
    "three decimals": format_table(PIXEL_LINES, format_cell="{:.3f}".format),
    "decimal commas": format_table(PIXEL_LINES, ";", format_cell=lambda n: f"{n},000"),
    "thousands": format_table(PIXEL_LINES, "\t", format_cell="{:,}".format),
    "thousands with points": format_table(
        PIXEL_LINES, ";", format_cell=lambda n: f"{n:,}".replace(",", ".")
    ),
    "quoted thousands": format_table(
        PIXEL_LINES, ",", format_cell=lambda n: f'"{n:,}"' if n > 999 else str(n)
    ),
    "named columns": ",".join(f"bin {n}" for n in range(40))
    + "\n"
    + format_table(PIXEL_LINES, ","),
    "numbered columns": NUMERIC_HEADER + format_table(PIXEL_LINES, ","),
    "data frame": "," + NUMERIC_HEADER + format_table(prepend_index_column(PIXEL_LINES), ","),
    "pixel coordinates": format_table(np.column_stack([*np.divmod(np.arange(12), 4), PIXEL_LINES])),
}


def convert_text(directory, text):
    (directory / "1.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return convert_and_read(directory / "1.txt", fov_deg=[60])[2]


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_histogram_text_variants_are_parsed(tmp_path, monkeypatch, variant):
    monkeypatch.setattr(sources, "TEXT_BLOCK_BINS", 320)
    np.testing.assert_array_equal(convert_text(tmp_path, TEXT_VARIANTS[variant]), HISTOGRAMS[:1])


@given(
    seed=st.integers(0, 99),
    max_count=st.sampled_from([2, 1000, 65_537, 2**24]),
    delimiter=st.sampled_from([" ", "  ", "\t", ",", ";", " | "]),
    end=st.sampled_from(["\n", "\r\n", " \n"]),
)
def test_counts_round_trip_through_text(tmp_path_factory, seed, max_count, delimiter, end):
    expected = np.random.default_rng(seed).integers(0, max_count, (12, 21))
    expected[-1, -1] = max_count
    actual = convert_text(tmp_path_factory.mktemp("text"), format_table(expected, delimiter, end))
    np.testing.assert_array_equal(actual.reshape(12, 21), expected)


def format_with_cell(text):
    cells = PIXEL_LINES.astype(object)
    cells[9, 4] = text
    return format_table(cells, ",")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("1 2 3\n4 5 6\n", "no row of numbers"),
        (format_table(PIXEL_LINES).encode("utf-16"), "UTF-16"),
        (format_table(PIXEL_LINES[:11]), "require 12 lines of counts, but the file has only 11"),
        (format_table(PIXEL_LINES) * 2, "more than one view"),
        (format_table(PIXEL_LINES)[:-9], "line 12 has 3. values where 40 were expected"),
        ("x" + format_table(PIXEL_LINES), "line 1, column 1: 'x"),
        (format_with_cell("x"), "line 10, column 5: 'x'"),
        (format_with_cell("2.5"), "line 10, column 5: '2.5' is not an integer"),
        (format_with_cell(""), "line 10, column 5"),
        (format_with_cell("-3"), "-3 at view 0, row 2, column 1, bin 4.*negative"),
        (format_with_cell("9" * 400), "line 10, column 5"),
    ],
    ids=range(12),
)
def test_invalid_text_is_rejected_with_its_location(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        convert_text(tmp_path, text)


def format_decimal_comma(number):
    return f"{number:g}".replace(".", ",")


@pytest.mark.parametrize(
    "text",
    [
        format_table(OFFSET.reshape(3, 4)),
        format_table(OFFSET[None], ","),
        "offset (m)\r\n" + format_table(OFFSET[:, None], end="\r\n"),
        format_table(OFFSET[:, None], format_cell=format_decimal_comma),
        format_table(OFFSET.reshape(3, 4), ";", format_cell=format_decimal_comma),
        format_table(OFFSET[:, None]).replace("1000.0", "nan").replace("10.0", "inf"),
    ],
    ids=range(6),
)
def test_offset_text_variants_are_parsed(tmp_path, text):
    (tmp_path / "offset.txt").write_text(text)
    expected = np.where(DEAD_PIXEL_MASK, np.nan, OFFSET.reshape(3, 4))
    np.testing.assert_array_equal(read_range_offset(tmp_path / "offset.txt", 3, 4), expected)


@pytest.mark.parametrize("values", [OFFSET[1:, None], OFFSET.reshape(4, 3), np.zeros((13, 1))])
def test_offsets_with_the_wrong_shape_are_rejected(tmp_path, values):
    (tmp_path / "offset.txt").write_text(format_table(values))
    with pytest.raises(InputError, match=r"offset\.txt"):
        read_range_offset(tmp_path / "offset.txt", 3, 4)


PULSE = np.array([[-1500, 0], [-750, 0.125], [0, 0.5], [750, 0.375], [1500, -0.01], [2250, 0.01]])


@pytest.mark.parametrize(
    "text",
    [
        "t_ps,irf\n" + format_table(PULSE, ","),
        "IRF;Time (ns)\n"
        + format_table((PULSE / [1000, 1])[::-1, ::-1], ";", format_cell=format_decimal_comma),
        ",t_ps,irf\n" + format_table(prepend_index_column(PULSE), ","),
        "# t_ps irf\n" + format_table(PULSE),
        "t_ps,irf,remark\n"
        + format_table(PULSE[:3], ",", ",rising\n")
        + format_table(PULSE[3:], ",", ",\n"),
        "t_ps,irf,remark\n"
        + format_table(PULSE[:3], ",", ",\n")
        + format_table(PULSE[3:], ",", ",falling\n"),
    ],
    ids=range(6),
)
def test_response_sampled_at_the_bin_width_is_unchanged(tmp_path, text):
    (tmp_path / "irf.csv").write_text(text)
    actual = read_response(tmp_path / "irf.csv", 7.5e-10)
    np.testing.assert_allclose(actual[actual > 1e-9], [0.125, 0.5, 0.375])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "time,irf\n" + format_table(PULSE, ","), "the time with its unit"),
        ("a.csv", "t_ps,irf\n-1500,\n-750,\n0,\n", "has no amplitude"),
        ("a.csv", "t_s,irf\n" + format_table(PULSE, ","), "spans over"),
        ("a.yaml", "p1: [", "not valid YAML"),
        ("a.yaml", "a: &a {b: 1}\nc: {d: *a, e: *a}", "no block with fx"),
        ("a.yaml", "p1: {fx: 1, fy: 1, cx: 1}", "cy of block 'p1' is missing"),
        ("a.yaml", "fx: 1,5\nfy: 1\ncx: 1\ncy: 1", "fx .* '1,5'"),
        (
            "a.yaml",
            "{fx: 1, fy: 1, cx: 1, cy: 1, distortion: [1]}",
            "'distortion' is not supported",
        ),
        ("a.json", "{", "not valid JSON"),
        ("a.json", '{"frames": [{"file_path": "a"}]}', r"frames\[0\] requires"),
        ("a.json", format_pose_json("a", np.eye(3)[None]), r"frames\[0\] requires"),
    ],
    ids=range(11),
)
def test_invalid_sidecar_is_rejected(tmp_path, name, text, message):
    path = tmp_path / name
    path.write_text(text)
    readers = {".csv": (read_response, 7.5e-10), ".yaml": (read_lens, None), ".json": (read_poses,)}
    reader, *arguments = readers[path.suffix]
    with pytest.raises(InputError, match=message):
        reader(path, *arguments)
