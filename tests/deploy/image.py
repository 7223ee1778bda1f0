"""A Dockerfile parser, for tests that run without a container engine."""

import json
import re
import shlex
import shutil
import tomllib
from dataclasses import dataclass, field
from importlib.metadata import distribution

from packaging.requirements import Requirement

from tests.support.servers import ROOT

_PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass
class Image:
    env: dict = field(default_factory=lambda: {"PATH": _PATH})
    entrypoint: list = field(default_factory=list)
    workdir: str = "/"
    user: str = "0:0"
    sources: list = field(default_factory=list)  # The paths that COPY reads from the checkout.


def read_image(target):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    stages = {}
    for instruction, arguments in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if instruction == "FROM":
            base, _, name = arguments.split()
            image = stages[name] = Image(**vars(stages.get(base, Image())))
        elif instruction == "ENV":
            pairs = shlex.split(arguments.replace("$PATH", image.env["PATH"]))
            image.env = image.env | dict(pair.split("=", 1) for pair in pairs)
        elif instruction == "ENTRYPOINT":
            image.entrypoint = json.loads(arguments)
        elif instruction in ("WORKDIR", "USER"):
            setattr(image, instruction.lower(), arguments)
        elif instruction == "COPY" and not arguments.startswith("--from"):
            image.sources = image.sources + arguments.split()[:-1]
    return stages[target]


def copy_sources(directory):
    """Copy to `directory` exactly the files from which the Dockerfile builds the wheel."""
    directory.mkdir()
    for name in read_image("wheel").sources:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, directory)


def read_pyproject():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def list_api_distributions():
    """Return the installed distributions that the `api` dependency group requires, transitively."""
    pending = [Requirement(line) for line in read_pyproject()["dependency-groups"]["api"]]
    distributions, visited = {}, set()
    while pending:
        requirement = pending.pop()
        installed = distribution(requirement.name)
        distributions[installed.name] = installed
        for extra in {"", *requirement.extras}:
            if (installed.name, extra) not in visited:
                visited.add((installed.name, extra))
                pending += [
                    dependency
                    for dependency in map(Requirement, installed.requires or [])
                    if not dependency.marker or dependency.marker.evaluate({"extra": extra})
                ]
    return list(distributions.values())


def link_api_libraries(site_packages):
    """Symlink the top-level files of the `api` group's distributions into `site_packages`."""
    for installed in list_api_distributions():
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(installed.locate_file(name))
