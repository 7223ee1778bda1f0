"""Helpers that perform user actions on the page and read its rendered output."""

import base64
import io

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.contracts import samples

API_KEY = "änn-key"
STORED_JOB_ID = samples.read_stored_jobs()["succeeded"]["id"]
HTML_NAME = "<img src=x onerror=alert(1)><b>&amp;"
MARGIN_PIXELS, READOUT_PIXELS = 4, 56  # cropped from screenshots of the 3D view

_DROP_FILE_SCRIPT = """(files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, base64] of Object.entries(files)) {
        const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
        dataTransfer.items.add(new File([bytes], name));
    }
    for (const type of ["dragover", "drop"]) {
        const event = new DragEvent(type, {dataTransfer, bubbles: true, cancelable: true});
        if (document.querySelector("main").dispatchEvent(event)) throw new Error("unhandled event");
    }
}"""


def drop_file(page, filename, data):
    drop_files(page, {filename: data})


def drop_files(page, contents):
    files = {filename: base64.b64encode(data).decode() for filename, data in contents.items()}
    page.evaluate(_DROP_FILE_SCRIPT, files)


def enter_api_key(page, api_key):
    page.get_by_role("textbox", name="API key").fill(api_key)
    page.keyboard.press("Enter")


def read_legend_colours(page):
    return page.locator("#legend").evaluate(
        """(legend) => Object.fromEntries([...legend.querySelectorAll("label")].map((label) => [
            label.querySelector(".name").textContent,
            label.querySelector(".swatch").style.background.match(/\\d+/g).map(Number),
        ]))"""
    )


def find_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def download_file(page, button_name):
    """Click a button, and return the filename and content of the download."""
    with page.expect_download() as download:
        find_button(page, button_name).click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def capture_view(page):
    """Wait until the 3D view is complete, and return its pixels without border and readout."""
    canvas = page.get_by_role("application")
    expect(canvas).to_have_attribute("aria-busy", "false")
    image = Image.open(io.BytesIO(page.screenshot(clip=canvas.bounding_box())))
    pixels = np.asarray(image.convert("RGB"))
    return pixels[READOUT_PIXELS:-MARGIN_PIXELS, MARGIN_PIXELS:-MARGIN_PIXELS]


def select_point_pixels(pixels):
    """Return the colours of the pixels that show points. The background is nearly grey."""
    return pixels[np.ptp(pixels, axis=-1) > 20]


def focus_by_tab(page, control, max_presses=80):
    for _ in range(max_presses):
        page.keyboard.press("Tab")
        if control.evaluate("node => node === document.activeElement"):
            return
    raise AssertionError(f"{max_presses} Tab presses did not focus {control}")
