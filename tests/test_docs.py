"""Tests that the manual's examples run and that its links resolve.

The `sh` and `python` blocks of a page run in order, in one empty directory, with a server running.
A block that starts with `# file: NAME` is saved under that name. A `console` block requires
something that the test lacks, such as a cluster, so only its command and flag names are checked.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

from scripts.generate_references import REFERENCE_DIRECTORY, render_pages
from service.cli.main import create_app
from tests.support.servers import ROOT, Sandbox

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read_code_blocks(page):
    """Return the language and the text of each fenced code block of `page`."""
    return CODE_BLOCK_PATTERN.findall(page.read_text())


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def parametrize_pages(*languages):
    """Parametrize `page` over the pages with a block in one of `languages`, or over all pages."""
    pages = [
        page
        for page in PAGES
        if not languages or any(language in languages for language, _ in read_code_blocks(page))
    ]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def assert_flags_exist(arguments):
    tokens, command = shlex.split(arguments, comments=True), typer.main.get_command(create_app())
    while hasattr(command, "commands") and not tokens[0].startswith("-"):
        command = command.commands[tokens.pop(0)]
    valid_flags = {flag for param in command.params for flag in param.opts + param.secondary_opts}
    flags = {token.partition("=")[0] for token in tokens if re.match(r"--?[a-z]", token)}
    assert flags <= valid_flags | {"--help"}, arguments


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("server")) as sandbox:
        yield sandbox.start_server().wait_until_ready()


@parametrize_pages(*INTERPRETERS)
def test_examples_run_without_library_warnings(page, server, find_program, tmp_path):
    find_program("curl")
    server_address = server.url.removeprefix("http://").rstrip("/")
    # Without fail-with-body, curl exits with 0 for every HTTP status.
    (tmp_path / ".curlrc").write_text("fail-with-body\nnoproxy = *\n")
    env = os.environ | {
        "CURL_HOME": str(tmp_path),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    for language, text in read_code_blocks(page):
        if file_directive := re.match(r"# file: (\S+)", text):
            (tmp_path / file_directive[1]).write_text(text)
        elif language in INTERPRETERS:
            command = [*INTERPRETERS[language], text.replace("localhost:8000", server_address)]
            result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True)
            assert result.returncode == 0, (text, result.stdout[-1000:], result.stderr[-2000:])
            assert not re.search(rb"site-packages\S+ \w*Warning|nanobind", result.stderr), text


@parametrize_pages("console")
def test_console_blocks_name_existing_commands(page):
    text = "".join(text for language, text in read_code_blocks(page) if language == "console")
    for line in re.findall(r"^\$ (.*)", text.replace("\\\n", " "), re.MULTILINE):
        for target in re.findall(r"\bmake ([\w-]+)", line):
            assert f"\n{target}:" in (ROOT / "Makefile").read_text(), line
        for module in re.findall(r"-m (benchmarks[\w.]*)", line):
            path = ROOT / module.replace(".", "/")
            assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), line
        for arguments in re.findall(r"^(?:\w+=\S+ )*(?:\S*bin/)?echosweep ([^|&;>]+)", line):
            assert_flags_exist(arguments)


@parametrize_pages()
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", read_prose(path).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_generated_references_are_current(server):
    for name, text in render_pages(server.http.get("/openapi.json").json()).items():
        assert (REFERENCE_DIRECTORY / name).read_text() == text, f"{name} is stale: run `make docs`"


def test_site_navigation_lists_every_page():
    navigation = str(tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"])
    pages = {path.relative_to(ROOT / "docs").as_posix() for path in ROOT.glob("docs/**/*.md")}
    assert set(re.findall(r"[\w/-]+\.md", navigation)) == pages
