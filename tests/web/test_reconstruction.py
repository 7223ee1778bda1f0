import io
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from models.spl.job import RESULT_FILES
from models.spl.simulate.screen import SimulationConfig, simulate_screen
from tests.web.page_actions import (
    HTML_NAME,
    capture_view,
    download_file,
    drop_file,
    find_button,
    focus_by_tab,
    select_point_pixels,
)

_READ_OPAQUE_MASK_SCRIPT = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return [...data.filter((_, index) => index % 4 === 3)].map(Boolean);
}"""


@pytest.fixture(scope="module")
def capture():
    np.savez(
        stream := io.BytesIO(),
        **simulate_screen(SimulationConfig.from_preset("tiny", views=2)).capture,
    )
    return stream.getvalue()


def set_steps(page, steps):
    page.get_by_text("Options for the next capture").click()
    page.get_by_role("textbox", name="steps").fill(str(steps))


def test_dropped_capture_is_shown_in_3d_and_as_depth_maps(server, open_page, capture):
    page = open_page(server, "#reconstruct")
    set_steps(page, 30)
    page.get_by_role("tab", name="Label a cloud").click()
    drop_file(page, f"{HTML_NAME}.npz", capture)
    expect(page.locator("#job-status")).to_contain_text("Finished in")
    expect(page.get_by_role("heading", name=f"{HTML_NAME}.npz")).to_be_visible()
    assert page.locator(".sidebar img, .sidebar b").count() == 0
    files_path = f"/reconstruct/{page.url.rpartition('/')[2]}/files"
    expect(page.locator("#job-files button")).to_have_count(len(RESULT_FILES))
    assert download_file(page, "hidden.ply") == (
        "hidden.ply",
        server.http.get(f"{files_path}/hidden.ply").content,
    )

    page.reload()  # The URL fragment reopens the job.
    views = []
    for layer in ("Hidden", "Foreground", "Both"):
        page.get_by_role("radio", name=layer).check()
        views.append(capture_view(page))
    assert len({view.tobytes() for view in views}) == 3
    assert all(len(select_point_pixels(view)) > 500 for view in views)

    depth = np.load(io.BytesIO(server.http.get(f"{files_path}/depth.npz").content))
    page.get_by_role("radio", name="Depth maps").check()
    page.get_by_role("slider", name="View").fill("1")
    page.get_by_label("Measured hidden depth only").check()
    for layer, mask in (("foreground", True), ("hidden", depth["hidden_support"][1] > 0)):
        canvas = page.get_by_role("application", name=f"Depth of the {layer} layer")
        assert (
            canvas.evaluate(_READ_OPAQUE_MASK_SCRIPT)
            == (np.isfinite(depth[layer][1]) & mask).ravel().tolist()
        )
    canvas.hover()
    text = page.locator("#depth-maps .readout").inner_text()
    row, column = map(int, re.match(r"Row (\d+), column (\d+)", text).groups())
    assert abs(row - 11.5) < 1 and abs(column - 15.5) < 1
    for layer in ("foreground", "hidden"):
        assert f"{layer} {depth[layer][1, row, column]:.2f} m".replace("nan m", "none") in text

    page.get_by_role("radio", name="Fit").check()
    assert page.locator("#preview img").evaluate("img => img.decode().then(() => img.naturalWidth)")


def test_job_is_monitored_cancelled_and_deleted_by_keyboard(server, open_page, capture):
    job = server.http.post("/reconstruct?steps=200000", content=capture).json()
    page = open_page(server, "#reconstruct")
    row = page.get_by_role("list", name="Jobs").get_by_role("button", name=job["id"])
    expect(row).to_be_visible()
    focus_by_tab(page, row)
    page.keyboard.press("Enter")
    progress = page.locator("#job-progress")
    expect(progress).to_contain_text("of 200,000")
    expect(progress).not_to_have_text(progress.text_content())

    focus_by_tab(page, find_button(page, "Cancel job"))
    page.keyboard.press("Enter")
    expect(page.locator("#job-status")).to_have_text("The job was cancelled.")
    assert server.http.get(f"/reconstruct/{job['id']}").json()["status"] == "cancelled"
    page.once("dialog", lambda dialog: dialog.accept())
    expect(find_button(page, "Delete job")).to_be_focused()
    page.keyboard.press("Enter")
    expect(row).to_be_hidden()
    assert server.http.get(f"/reconstruct/{job['id']}").status_code == 404


def test_invalid_capture_and_unknown_job_show_errors(server, open_page):
    page = open_page(server, "#reconstruct/absent")
    alert = page.get_by_role("alert")
    expect(alert).to_have_text(re.compile(r"^Could not open the job: .*job.*\.$"))
    drop_file(page, "notes.h5", b"hello")
    expect(alert).to_have_text(re.compile(r"^Could not reconstruct notes\.h5: .*HDF5.*\.$"))


def test_failed_job_shows_cause(server, open_page, capture):
    arrays = dict(np.load(io.BytesIO(capture)))
    noise = np.random.default_rng(0).poisson(1, arrays["histograms"].shape)
    np.savez(stream := io.BytesIO(), **arrays | {"histograms": noise})
    page = open_page(server)
    drop_file(page, "noise.npz", stream.getvalue())
    expect(page.locator("#job-status")).to_have_text(re.compile("failed|Finished"))
    job = server.http.get(f"/reconstruct/{page.url.rpartition('/')[2]}").json()
    expect(page.locator("#job-progress")).to_contain_text(
        f"The job failed: {job['error'].replace('`', '')}"
    )


def test_double_click_on_sample_starts_one_job(server, open_page):
    page = open_page(server, "#reconstruct")
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    find_button(page, "Sample").dblclick()
    expect(page.locator("#job-name")).to_have_text("sample.npz")
    find_button(page, "Cancel job").click()
    expect(page.locator("#job-status")).to_have_text("The job was cancelled.")
    assert requested_urls.count(f"{server.url}/sample/capture") == 1
