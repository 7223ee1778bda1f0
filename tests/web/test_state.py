"""The page stays consistent with the server and with the user's last action."""

import re

import numpy as np
from playwright.sync_api import expect

from tests.contracts import samples
from tests.support.servers import make_auth_headers
from tests.web.page_actions import (
    API_KEY,
    STORED_JOB_ID,
    capture_view,
    drop_file,
    drop_files,
    enter_api_key,
    find_button,
)

_STOP_AFTER_UPLOAD_SCRIPT = """() => {
    const send = XMLHttpRequest.prototype.send;
    XMLHttpRequest.prototype.send = function (body) {
        const stop = () => document.querySelector(".transfer button").click();
        if (body) this.upload.addEventListener("loadend", stop);
        send.call(this, body);
    };
}"""


def create_cancelled_job(server, headers=None):
    job_id = samples.submit_job(server.http, steps=1, headers=headers)
    server.http.post(f"/reconstruct/{job_id}/cancel", headers=headers).raise_for_status()
    return job_id


def list_job_ids(server):
    return {job["id"] for job in server.http.get("/reconstruct").json()["jobs"]}


def test_stop_after_upload_leaves_no_job(server, open_page):
    existing_ids = list_job_ids(server)
    page = open_page(server, "#reconstruct")
    page.evaluate(_STOP_AFTER_UPLOAD_SCRIPT)
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        drop_file(page, "room.npz", samples.CAPTURE.read_bytes())
    assert list_job_ids(server) == existing_ids


def test_mistyped_key_is_not_stored_and_new_key_clears_jobs(server_with_keys, open_page):
    job_id = create_cancelled_job(server_with_keys, make_auth_headers("bob-key"))
    page = open_page(server_with_keys, f"#reconstruct/{job_id}")
    enter_api_key(page, "bob-key")
    expect(page.locator("#job-id")).to_have_text(job_id)
    page.get_by_text("Options for the next capture").click()
    page.get_by_role("textbox", name="steps").fill("7")

    find_button(page, "API key").click()
    enter_api_key(page, "bob-kye")
    expect(page.get_by_role("dialog")).to_contain_text("rejected that key")
    page.keyboard.press("Escape")
    assert page.evaluate("sessionStorage.getItem('echosweep key')") == "bob-key"
    expect(page.get_by_role("textbox", name="steps")).to_have_value("7")

    page.evaluate("sessionStorage.setItem('echosweep key', 'revoked')")
    page.get_by_role("tab", name="Label a cloud").click()
    page.get_by_role("tab", name="Reconstruct a scene").click()
    enter_api_key(page, API_KEY)
    expect(page.locator("#job")).to_be_hidden()
    expect(page.get_by_role("button", name=job_id)).to_be_hidden()
    assert job_id not in page.url
    server_with_keys.http.delete(f"/reconstruct/{job_id}", headers=make_auth_headers("bob-key"))


def test_job_opened_during_outage_is_shown_afterwards(server, open_page):
    page = open_page(server, "#reconstruct")
    row = page.get_by_role("button", name=STORED_JOB_ID)
    expect(row).to_be_visible()
    page.context.set_offline(True)
    row.click()
    expect(page.locator("#job-progress")).to_contain_text("Waiting for the server")
    page.context.set_offline(False)
    expect(page.locator("#scene-view")).to_be_visible()


def test_job_deleted_elsewhere_disappears(server, open_page):
    job_id = create_cancelled_job(server)
    page = open_page(server, f"#reconstruct/{job_id}")
    expect(page.locator("#job-id")).to_have_text(job_id)
    server.http.delete(f"/reconstruct/{job_id}").raise_for_status()
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.get_by_role("button", name=job_id)).to_be_hidden()
    expect(page.locator("#job")).to_be_hidden()


def test_collapsed_options_are_listed_and_can_be_reset(server, open_page, points):
    page = open_page(server)
    panel = page.get_by_text("Model, votes and sensor")
    panel.click()
    page.get_by_role("combobox", name="units").select_option("mm")
    panel.click()
    expect(page.get_by_text("Options in use: units=mm")).to_be_in_viewport()
    find_button(page, "Reset options").click()
    with page.expect_request("**/segment?*") as request:
        drop_file(page, "scan.bin", points.tobytes())
    assert "units" not in request.value.url


def test_late_download_keeps_warnings_of_displayed_cloud(server, open_page, points):
    page = open_page(server)
    drop_file(page, "first.bin", points.tobytes())
    pending_routes = []
    page.route(re.compile("output=label"), lambda route: pending_routes.append(route))
    page.get_by_label("Format to download").select_option("label")
    find_button(page, "Download").click()
    drop_file(page, "second.bin", np.vstack([points, points[:3] * np.nan]).tobytes())
    expect(page.locator("#cloud-warnings")).to_contain_text("3 of")
    with page.expect_download():
        pending_routes[0].fulfill(body=b"labels", headers={"X-Warnings": '["stale"]'})
    assert "3 of" in page.locator("#cloud-warnings").inner_text()


def test_each_failed_file_has_its_own_error(server, open_page):
    page = open_page(server)
    drop_files(page, {"a.npz": b"not a capture", "b.npz": b"nor this", "c.npz": b"nor that"})
    errors = page.get_by_role("alert").locator("p")
    expect(errors).to_contain_text(["a.npz", "b.npz", "c.npz"])
    drop_files(page, {"a.bin": b"", "b.bin": b""})
    expect(errors.last.locator("code")).to_have_text("echosweep segment")


def test_labelling_again_keeps_camera_and_filters(server, open_page, points):
    page = open_page(server)
    drop_file(page, "scan.bin", points.tobytes())
    checkbox = page.locator("#legend input").first
    checkbox.uncheck()
    page.get_by_role("application").press("ArrowLeft")
    expected_view = capture_view(page)
    page.get_by_text("Model, votes and sensor").click()
    page.get_by_role("combobox", name="units").select_option("m")
    find_button(page, "Label again").click()
    expect(page.locator("#cloud-summary")).to_contain_text("units=m")
    expect(checkbox).not_to_be_checked()
    assert np.mean((capture_view(page) != expected_view).any(axis=-1)) < 0.001
