"""Tests of the Dockerfile and the compose file that need no container engine."""

import re

import pytest
import yaml
from packaging.requirements import Requirement

from tests.deploy.image import list_api_distributions, read_image, read_pyproject
from tests.support.servers import ROOT


def test_build_context_equals_copied_paths():
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule[0] == "!"} == set(read_image("wheel").sources)


@pytest.mark.parametrize("target", ["api", "cpu", "cuda"])
def test_image_user_matches_chart(render_values, target):
    pod = render_values("default").pods["api"]["spec"]["securityContext"]
    assert read_image(target).user == f"{pod['runAsUser']}:{pod['runAsGroup']}" != "0:0"


@pytest.mark.parametrize("app", ["api", "segment", "reconstruct"])
def test_compose_matches_chart(render_values, parse_settings, app):
    text = re.sub(r"\$\{\w+:\?.*?\}", "secret", (ROOT / "deploy/compose.yaml").read_text())
    services = yaml.safe_load(text)["services"]
    service = services[app]
    assert service["image"] == render_values("default").get_container(app)["image"]
    assert service["command"] == render_values("default").get_container(app)["args"]
    settings = parse_settings(read_image("cpu").env | service["environment"])
    assert settings.queue_url == "redis://:secret@redis:6379/0"
    assert bool(settings.keys) == (app == "api")
    assert service["volumes"] == [f"store:{settings.store}"]
    assert f":{settings.metrics_port}/readyz" in service["healthcheck"]["test"][-1]
    assert int(service["stop_grace_period"].removesuffix("s")) > settings.drain_seconds + 5


def test_api_group_is_a_subset_of_the_project_dependencies():
    pyproject = read_pyproject()
    group_names, project_names = (
        {Requirement(line).name for line in lines}
        for lines in (pyproject["dependency-groups"]["api"], pyproject["project"]["dependencies"])
    )
    assert group_names < project_names


def test_api_libraries_are_under_500_megabytes():
    files = [file for installed in list_api_distributions() for file in installed.files]
    assert sum(file.locate().stat().st_size for file in files) < 500e6
