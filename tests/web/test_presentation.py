"""Layout, colours, picking and accessibility, in both themes and at both widths."""

import io
import re

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.contracts import samples
from tests.web.page_actions import (
    MARGIN_PIXELS,
    READOUT_PIXELS,
    STORED_JOB_ID,
    capture_view,
    drop_file,
    find_button,
    focus_by_tab,
    read_legend_colours,
)

WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 360, "height": 640}
_CLICK_SCRIPT = """(canvas, positions) => positions.map(([x, y]) => {
    canvas.onclick({offsetX: x, offsetY: y, detail: 1});
    return canvas.parentNode.querySelector(".readout").textContent;
})"""


def compute_luminance(colours):
    values = np.asarray(colours) / 255
    linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def test_click_marks_and_names_the_drawn_point(server, open_page, points):
    page = open_page(server)
    drop_file(page, "scan.bin", points.tobytes())
    pixels = capture_view(page).astype(float)
    colours = read_legend_colours(page)
    rows, columns = np.nonzero(np.ptp(pixels, axis=-1) > 30)
    selected = np.random.default_rng(0).choice(len(rows), 120, replace=False)
    positions = np.c_[columns[selected] + MARGIN_PIXELS, rows[selected] + READOUT_PIXELS]
    canvas = page.get_by_role("application")
    readouts = canvas.evaluate(_CLICK_SCRIPT, positions.tolist())
    named = np.array([colours[re.search(r": (\S+),", text)[1]] for text in readouts])
    drawn = pixels[rows[selected], columns[selected]]
    # Lighting scales a colour. Subpixel rounding can change the pixels on a point's edge.
    errors = abs(drawn / drawn.max(1, keepdims=True) - named / named.max(1, keepdims=True)).max(1)
    assert np.count_nonzero(errors > 0.05) <= 2
    marker, origin = page.locator("#cloud-view .marker").bounding_box(), canvas.bounding_box()
    centre = [marker[axis] + marker["width"] / 2 - origin[axis] for axis in "xy"]
    np.testing.assert_allclose(centre, positions[-1], atol=12)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_class_colours_are_visible_and_distinct(server, open_page, theme):
    page = open_page(server)
    page.emulate_media(color_scheme=theme)
    classes = server.http.get("/models").json()["models"][0]["classes"]
    colours, colormap, background = page.evaluate(
        """async ([colours, theme]) => [
            (await import("./static/viewer/palette.js")).adaptColours(colours, theme),
            [...(await import("./static/viewer/colormap.js")).COLORMAPS[theme]],
            getComputedStyle(document.querySelector(".viewport")).backgroundColor.match(/\\d+/g),
        ]""",
        [[item["colour"] for item in classes], theme],
    )
    all_colours = np.vstack([colours, np.reshape(colormap, (-1, 4))[:, :3]])
    ratios = (compute_luminance(all_colours) + 0.05) / (
        compute_luminance(np.int_(background)) + 0.05
    )
    assert np.maximum(ratios, 1 / ratios).min() >= 3
    distances = np.linalg.norm(np.array(colours)[:, None] - colours, axis=-1)
    assert distances[np.triu_indices(len(colours), 1)].min() > 30


def test_georeferenced_tile_opens_uncropped(server, open_page):
    tile = np.random.default_rng(0).uniform([0, 0, 0], [100, 100, 3], (3000, 3))
    np.save(stream := io.BytesIO(), tile + np.array([500_000, 5_400_000, 300]))
    page = open_page(server)
    drop_file(page, "tile.npy", stream.getvalue())
    point_mask = np.ptp(capture_view(page), axis=-1) > 20
    assert point_mask.sum() > 1000
    assert not (point_mask[:, [0, -1]].any() or point_mask[-1].any())


def test_errors_legend_and_progress_are_on_screen(server, open_page, points):
    page = open_page(server)
    page.set_viewport_size(NARROW)
    drop_file(page, "scan.bin", points.tobytes())
    expect(page.locator("#legend li").first).to_be_in_viewport(ratio=1)
    find_button(page, "Download").scroll_into_view_if_needed()
    drop_file(page, "wrong.ply", b"ply\nbroken")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)

    page.set_viewport_size(WIDE)
    page.route("**/segment?*", lambda route: None)  # The request stays pending.
    page.get_by_text("Model, votes and sensor").click()
    find_button(page, "Label again").click()
    expect(page.get_by_role("progressbar")).to_be_in_viewport(ratio=1)
    page.unroute_all(behavior="ignoreErrors")


def test_depth_maps_are_keyboard_readable_and_near_is_yellow(server, open_page):
    depth = samples.load_arrays((samples.VERSION_1 / "result/depth.npz").read_bytes())["hidden"][0]
    page = open_page(server, f"#reconstruct/{STORED_JOB_ID}")
    expect(page.locator("#scene-view")).to_be_visible()
    focus_by_tab(page, page.get_by_role("application"), max_presses=6)
    page.get_by_role("radio", name="Depth maps").check()
    canvas = page.get_by_role("application", name="Depth of the hidden layer")
    focus_by_tab(page, canvas, max_presses=2)
    page.keyboard.press("ArrowRight")
    readout = page.locator("#depth-maps .readout")
    expect(readout).to_contain_text(re.compile(f"Row 6, column 9: .*hidden {depth[6, 9]:.2f} m"))
    rgba = canvas.evaluate("node => [...node.getContext('2d').getImageData(0, 0, 16, 12).data]")
    near, far = np.reshape(rgba, (-1, 4))[[np.nanargmin(depth), np.nanargmax(depth)]]
    assert near[1] - near[2] > far[1] - far[2]


def test_axe_finds_no_serious_violation(server, open_page, points):
    page, axe = open_page(server), Axe()
    violations = []

    def audit_view(name):
        for theme, size in (("light", WIDE), ("dark", WIDE), ("dark", NARROW), ("light", NARROW)):
            page.emulate_media(color_scheme=theme)
            page.set_viewport_size(size)
            violations.extend(
                (name, theme, size["width"], item["id"], item["nodes"][0]["target"])
                for item in axe.run(page).response["violations"]
                if item["impact"] in ("serious", "critical")
            )

    drop_file(page, "scan.bin", points.tobytes())
    expect(page.locator("#cloud-name")).to_have_text("scan.bin")
    page.get_by_text("Model, votes and sensor").click()
    drop_file(page, "wrong.ply", b"ply\nbroken")
    expect(page.get_by_role("alert")).to_be_visible()
    audit_view("cloud")
    page.goto(f"{server.url}/#reconstruct/{STORED_JOB_ID}")
    page.get_by_role("radio", name="Depth maps").check()
    audit_view("depth maps")
    assert violations == []
