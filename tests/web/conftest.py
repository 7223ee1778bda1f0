import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from models.datasets.synthetic.street import simulate_sweep
from tests.contracts import samples
from tests.support.servers import TIMEOUT_S, Sandbox
from tests.web.page_actions import API_KEY


@pytest.fixture(scope="package")
def browser(find_program):
    expect.set_options(timeout=1000 * TIMEOUT_S)
    flags = ["--enable-unsafe-swiftshader", "--disable-quic"]  # WebGL without a GPU
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"), args=flags)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """A server with default settings and no API keys, whose store has a finished job."""
    directory = tmp_path_factory.mktemp("server")
    samples.extract_store(directory / "store")
    shutil.rmtree(directory / "store/open")  # The stored interrupted job is not resumed.
    with Sandbox(directory) as sandbox:
        yield sandbox.start_server().wait_until_ready()


@pytest.fixture(scope="package")
def server_with_keys(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("server_with_keys")) as sandbox:
        yield sandbox.start_server(
            api_keys=f"ann:{API_KEY},bob:bob-key", max_cloud_bytes=2**20
        ).wait_until_ready()


@pytest.fixture
def open_page(browser):
    """Return a page factory. Script errors and requests to other origins fail the test."""
    context = browser.new_context(viewport={"width": 760, "height": 480})
    context.set_default_timeout(1000 * TIMEOUT_S)
    errors = []

    def create_page(server, fragment=""):
        page, allowed_prefixes = context.new_page(), (f"{server.url}/", "blob:")
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda m: "Content Security" in m.text and errors.append(m.text))
        page.on("request", lambda r: r.url.startswith(allowed_prefixes) or errors.append(r.url))
        page.goto(f"{server.url}/{fragment}")
        return page

    yield create_page
    context.close()
    assert not errors


@pytest.fixture(scope="package")
def points():
    return simulate_sweep(beams=32, columns=256).points
