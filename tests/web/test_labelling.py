import io
import re

import numpy as np
from playwright.sync_api import expect

from models.datasets.synthetic.street import simulate_sweep
from tests.web.page_actions import (
    HTML_NAME,
    MARGIN_PIXELS,
    READOUT_PIXELS,
    capture_view,
    download_file,
    drop_file,
    find_button,
    focus_by_tab,
    read_legend_colours,
    select_point_pixels,
)


def test_dropped_cloud_is_rendered_filtered_and_downloaded(server, open_page, points):
    points = np.vstack([np.full((5, 4), np.nan, np.float32), points])
    expected = server.http.post("/segment", content=points.tobytes()).json()
    labels, confidence = np.array(expected["labels"]), np.array(expected["confidence"], np.float32)
    page = open_page(server, "#reconstruct")
    drop_file(page, f"{HTML_NAME}.bin", points.tobytes())

    expect(page.get_by_role("heading", name=f"{HTML_NAME}.bin")).to_be_visible()
    assert page.locator(".sidebar img, .sidebar b").count() == 0
    expect(page.locator("#cloud-warnings")).to_contain_text(f"5 of {len(points):,} points")
    counts = sorted(expected["counts"].items(), key=lambda item: -item[1])
    expect(page.locator("#legend label")).to_have_text([f"{c}{n:,}" for c, n in counts if n])
    unfiltered_view = capture_view(page)

    name, point_count = counts[0]
    index = expected["classes"].index(name)
    find_button(page, f"Only {name}").click()
    expect(page.locator("#visible-count")).to_contain_text(f"{point_count:,} of {len(points):,}")
    class_pixels, colour = (
        select_point_pixels(capture_view(page)).astype(float),
        np.array(read_legend_colours(page)[name]),
    )
    assert 100 < len(class_pixels) < len(select_point_pixels(unfiltered_view))
    hues = class_pixels / class_pixels.max(axis=1, keepdims=True)  # Lighting preserves the hue.
    assert abs(hues - colour / colour.max()).max() < 0.05

    min_confidence = round(float(np.median(confidence[labels == index])), 2)
    page.get_by_label("Minimum confidence").fill(f"{min_confidence:g}")
    expected_count = np.count_nonzero(
        (labels == index) & (confidence >= np.float32(min_confidence))
    )
    expect(page.locator("#visible-count")).to_contain_text(f"{expected_count:,} of")
    assert len(select_point_pixels(capture_view(page))) < len(class_pixels)
    page.get_by_label("Minimum confidence").fill("0")
    find_button(page, "None").click()
    assert not len(select_point_pixels(capture_view(page)))
    find_button(page, "All").click()
    assert np.array_equal(capture_view(page), unfiltered_view)
    page.get_by_role("radio", name="Confidence").check()
    assert not np.array_equal(capture_view(page), unfiltered_view)

    for output, suffix in (("ply", "-labelled.ply"), ("label", ".label"), ("laz", "-labelled.laz")):
        page.get_by_label("Format to download").select_option(output)
        filename, data = download_file(page, "Download")
        assert filename.endswith(f"&amp;{suffix}")
        assert (
            data == server.http.post(f"/segment?output={output}", content=points.tobytes()).content
        )


def test_click_describes_point_in_georeferenced_cloud(server, open_page, points):
    georeferenced = points.astype(float) + np.array([500_000, 5_400_000, 300, 0])
    np.save(stream := io.BytesIO(), georeferenced)
    expected = server.http.post("/segment", content=stream.getvalue()).json()
    page = open_page(server)
    drop_file(page, "map.npy", stream.getvalue())
    rows, columns = np.nonzero(np.ptp(capture_view(page), axis=-1) > 20)
    index = len(rows) // 2
    position = {"x": int(columns[index]) + MARGIN_PIXELS, "y": int(rows[index]) + READOUT_PIXELS}
    page.get_by_role("application").click(position=position)
    text = page.locator("#cloud-view .readout").inner_text()
    row, name, coordinates = re.fullmatch(
        r"Point (\d+): (\S+), confidence \d+%, at (.*)", text
    ).groups()
    assert name == expected["classes"][expected["labels"][int(row)]]
    np.testing.assert_allclose(
        np.array(coordinates.split(","), float), georeferenced[int(row), :3], 0, 0.0051
    )


def test_mesh_and_cloud_without_valid_points_are_shown(server, open_page):
    header = "ply\nformat ascii 1.0\nelement vertex 3\n" + "".join(
        f"property float {a}\n" for a in "xyz"
    )
    faces = "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    page = open_page(server)
    drop_file(page, "mesh.ply", f"{header}{faces}1 1 0\n2 1 0\n1 2 0\n3 0 1 2\n".encode())
    expect(page.locator("#visible-count")).to_have_text("Showing 3 of 3 points.")
    assert len(select_point_pixels(capture_view(page)))
    drop_file(page, "blank.bin", np.full(4, np.nan, np.float32).tobytes())
    expect(page.locator("#visible-count")).to_have_text("Showing 0 of 1 point.")
    expect(page.get_by_text("no valid points to draw")).to_be_visible()


def test_error_is_shown_and_cleared_by_corrected_option(server, open_page, points):
    page = open_page(server)
    degrees = points[:, :3] / (74_000, 111_000, 1) + (11.5, 48.1, 500)
    np.save(stream := io.BytesIO(), degrees)
    drop_file(page, f"{HTML_NAME}.npy", stream.getvalue())
    alert = page.get_by_role("alert")
    expect(alert).to_have_text(
        re.compile(rf"^Could not label {re.escape(HTML_NAME)}.*units=m.*\.$")
    )
    page.get_by_text("Model, votes and sensor").click()
    page.get_by_role("combobox", name="units").select_option("m")
    find_button(page, "Label again").click()
    expect(page.locator("#cloud-summary")).to_contain_text("units=m")
    expect(alert).to_be_hidden()

    page.context.set_offline(True)
    find_button(page, "Label again").click()
    expect(alert).to_contain_text("the server did not respond")


def test_controls_are_keyboard_accessible(server, open_page):
    page = open_page(server)
    page.on("filechooser", lambda _: None)  # Interception starts asynchronously.
    keyboard = page.keyboard
    focus_by_tab(page, find_button(page, "Sample"))
    keyboard.press("Enter")
    expect(page.locator("#cloud-name")).to_have_text("sample.bin")
    focus_by_tab(page, page.get_by_role("checkbox").first)
    before = page.locator("#visible-count").inner_text()
    keyboard.press("Space")
    expect(page.locator("#visible-count")).not_to_have_text(before)

    page.get_by_role("tab", selected=True).focus()
    focus_by_tab(page, page.get_by_role("application"), max_presses=3)
    views = [capture_view(page)]
    for key in ("ArrowLeft", "Shift+ArrowUp", "+"):
        keyboard.press(key)
        views.append(capture_view(page))
    assert len({view.tobytes() for view in views}) == 4
    keyboard.press("Home")
    assert np.array_equal(capture_view(page), views[0])

    focus_by_tab(page, page.get_by_role("tab", selected=True))
    keyboard.press("ArrowRight")
    focus_by_tab(page, find_button(page, "Choose a capture"))
    with page.expect_file_chooser():
        keyboard.press("Enter")


_RECORD_DRAWS_SCRIPT = """() => {
    const prototype = WebGL2RenderingContext.prototype, draw = prototype.drawArrays;
    window.draws = [];
    prototype.drawArrays = function (mode, first, count) {
        if (mode === this.POINTS) draws.push([first, count]);
        draw.call(this, mode, first, count);
    };
}"""


def test_million_points_render_progressively_and_completely(server, open_page, tmp_path):
    # Duplicate points load the viewer fully, but add no voxels for the model.
    np.resize(simulate_sweep(beams=32, columns=512).points, (10**6, 4)).tofile(tmp_path / "big.bin")
    page = open_page(server)
    page.set_input_files("#cloud-file", tmp_path / "big.bin")
    expect(page.locator("#visible-count")).to_contain_text("1,000,000 of 1,000,000")
    before = capture_view(page)
    page.evaluate(_RECORD_DRAWS_SCRIPT)
    page.mouse.move(500, 250)
    page.mouse.down()
    page.mouse.move(600, 270, steps=5)
    page.mouse.up()
    after = capture_view(page)
    assert len(select_point_pixels(after)) > 2000
    assert np.mean((after != before).any(axis=-1)) > 0.05

    draws = page.evaluate("draws")
    starts = [index for index, (first, _) in enumerate(draws) if first == 0]
    assert len(starts) > 1
    assert sum(count for _, count in draws[starts[-1] :]) == 10**6
    page.wait_for_timeout(200)
    assert page.evaluate("draws") == draws  # An idle viewer draws nothing.


def test_view_is_restored_after_webgl_context_loss(server, open_page, points):
    page = open_page(server)
    drop_file(page, "scan.bin", points.tobytes())
    before = capture_view(page)
    page.get_by_role("application").evaluate(
        """async (canvas) => {
            const extension = canvas.getContext("webgl2").getExtension("WEBGL_lose_context");
            const waitForEvent = (name) =>
                new Promise((resolve) => canvas.addEventListener(name, resolve));
            await Promise.all([waitForEvent("webglcontextlost"), extension.loseContext()]);
            setTimeout(() => extension.restoreContext());
            await waitForEvent("webglcontextrestored");
        }"""
    )
    assert np.array_equal(capture_view(page), before)
