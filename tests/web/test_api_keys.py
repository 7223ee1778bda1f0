import io

import numpy as np
from playwright.sync_api import expect

from models.spl.simulate.screen import SimulationConfig, simulate_screen
from tests.web.page_actions import API_KEY, download_file, drop_file, enter_api_key, find_button


def test_api_key_is_prompted_for_and_sent_with_every_request(
    server_with_keys, open_page, points, tmp_path
):
    page = open_page(server_with_keys)
    dialog, alert = page.get_by_role("dialog"), page.get_by_role("alert")
    expect(dialog).to_contain_text("requires a key")
    page.keyboard.press("Escape")
    expect(alert).to_contain_text("this server requires an API key.")

    drop_file(page, "scan.bin", points.tobytes())
    enter_api_key(page, "wrong")
    expect(dialog).to_contain_text("rejected that key")
    enter_api_key(page, API_KEY)
    expect(page.locator("#cloud-name")).to_have_text("scan.bin")
    expect(alert).to_be_hidden()
    expect(page.locator("select[name=model]")).to_contain_text("starter")
    page.get_by_label("Format to download").select_option("label")
    assert len(download_file(page, "Download")[1]) == 4 * len(points)

    (tmp_path / "big.bin").write_bytes(bytes(2**25))
    page.set_input_files("#cloud-file", tmp_path / "big.bin")
    expect(alert).to_contain_text("the limit")

    page.reload()
    np.savez(
        stream := io.BytesIO(), **simulate_screen(SimulationConfig.from_preset("tiny")).capture
    )
    with page.expect_response("**/events") as events:
        drop_file(page, "room.npz", stream.getvalue())
    assert events.value.ok
    find_button(page, "Cancel job").click()
    expect(page.locator("#jobs li")).to_contain_text(["cancelled"])
    assert API_KEY not in page.url + page.evaluate("JSON.stringify(localStorage) + document.cookie")

    find_button(page, "API key").click()
    enter_api_key(page, "bob-key")
    expect(page.get_by_text("There are no jobs yet.")).to_be_visible()
    expect(page.locator("#job")).to_be_hidden()
