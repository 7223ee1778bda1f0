"""Tests of the rendered chart, and of its consistency with the service's settings."""

import asyncio
import json

import kubernetes_validate
import pytest
from redis.connection import parse_url

from service import __version__
from service.settings import Settings
from tests.deploy.chart import APPS, CHART, EXTERNAL, PASSWORD, VALUES, HelmError, matches_labels
from tests.support.servers import Sandbox
from workers.broker.queue import Queue, RequeueMessage

MIN_KUBERNETES, MAX_KUBERNETES = "1.27", "1.36"
# The chart derives these settings from its other values.
DERIVED_SETTINGS = {"host", "port", "metrics_port", "api_keys", "redis_url", "store", "device"}
DERIVED_SETTINGS |= {"drain_seconds", "lame_duck_seconds"}
SECRET_SETTINGS = {"webhook_secret"}  # passed from a Secret through `api.env`


@pytest.mark.parametrize("name", VALUES)
def test_chart_passes_lint(helm, name):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=VALUES[name])


@pytest.mark.parametrize("version", [MIN_KUBERNETES, MAX_KUBERNETES])
def test_objects_match_the_strict_schemas(render_values, version):
    distinct = {json.dumps(item): item for name in VALUES for item in render_values(name)}
    for item in distinct.values():
        if not item["apiVersion"].startswith("keda.sh/"):
            assert kubernetes_validate.validate(item, version, strict=True) == version


def test_strict_validation_rejects_unknown_field(render_values):
    budget = render_values("default").select_kinds("PodDisruptionBudget")["api"]
    with pytest.raises(kubernetes_validate.ValidationError, match="maxUnavailible"):
        kubernetes_validate.validate(
            budget | {"spec": {"maxUnavailible": 1}}, MAX_KUBERNETES, strict=True
        )


def test_defaults_need_no_operator_and_run_one_worker_per_queue(render_values):
    objects = render_values("default")
    assert not objects.select_kinds("ScaledObject", "TriggerAuthentication", "Ingress")
    replicas = {
        name: item["spec"]["replicas"] for name, item in objects.select_kinds("Deployment").items()
    }
    assert replicas == {"api": 2, "segment": 1, "reconstruct": 1}
    assert "nvidia" not in json.dumps(objects)
    images = [objects.get_container(app)["image"] for app in APPS]
    assert images == [f"echosweep:{__version__}{suffix}" for suffix in ("-api", "", "")]


def test_api_tag_overrides_the_api_image_only(helm):
    objects = helm.render({"image": {"tag": "7", "apiTag": "slim"}})
    images = [objects.get_container(app)["image"] for app in APPS]
    assert images == ["echosweep:slim", "echosweep:7", "echosweep:7"]


def test_secrets_are_random_and_only_in_secrets(helm, render_values):
    objects = render_values("default")
    non_secret_json = json.dumps([item for item in objects if item["kind"] != "Secret"])
    assert not set(objects.secrets.values()) & set(helm.render({}).secrets.values())
    assert not [value for value in objects.secrets.values() if value in non_secret_json]
    assert [name for name in objects.pods if "ECHOSWEEP_API_KEYS" in objects.resolve_env(name)] == [
        "api"
    ]


def test_every_setting_can_be_set():
    schema = json.loads((CHART / "values.schema.json").read_text())
    schema_names = schema["properties"]["settings"]["propertyNames"]["enum"]
    assert set(schema_names) == set(Settings.model_fields) - DERIVED_SETTINGS - SECRET_SETTINGS, (
        "update values.schema.json"
    )


@pytest.mark.parametrize("app", APPS)
@pytest.mark.parametrize("name", ["default", "external", "everything", "bare"])
def test_pod_variables_are_valid_settings(render_values, parse_settings, name, app):
    objects = render_values(name)
    settings = parse_settings(objects.resolve_env(app))
    assert not settings.embedded
    grace = objects.pods[app]["spec"]["terminationGracePeriodSeconds"]
    assert grace > settings.lame_duck_seconds + settings.drain_seconds + 5


def test_external_redis_and_store_values_reach_the_pods(render_values):
    objects = render_values("external")
    assert set(objects.pods) == set(APPS)
    env = objects.resolve_env("reconstruct")
    assert parse_url(env["ECHOSWEEP_REDIS_URL"]) == {
        "host": "redis.test",
        "port": 6380,
        "db": 2,
        "username": "ann@lab",
        "password": PASSWORD,
    }
    assert env["ECHOSWEEP_STORE"] == "s3://scans/echosweep"
    assert (env["AWS_ENDPOINT_URL"], env["AWS_SECRET_ACCESS_KEY"]) == ("https://s3.test", "secret")


def test_a_gpu_pool_gets_the_cuda_image_and_a_gpu(render_values):
    objects = render_values("everything")
    for pool, resource in [("segment", "gpu"), ("reconstruct", "mig-1g.10gb")]:
        assert objects.get_container(pool)["image"] == "images.test/echosweep:7-cuda"
        assert objects.get_container(pool)["resources"]["limits"][f"nvidia.com/{resource}"] == 1
        assert objects.resolve_env(pool)["ECHOSWEEP_DEVICE"] == "cuda"
    tolerations = objects.pods["segment"]["spec"]["tolerations"]
    assert [toleration["key"] for toleration in tolerations] == ["spot", "nvidia.com/gpu"]
    assert objects.get_container("api")["image"] == "images.test/echosweep:7-api"
    assert objects.resolve_env("segment")["ECHOSWEEP_ENGINE"] == "onnx"


@pytest.mark.parametrize(
    "overrides",
    [{}, {"max_capture_bytes": 2**34, "deadline_seconds": 300.5}, {"max_capture_bytes": "9"}],
)
def test_ingress_limits_exceed_api_limits(helm, parse_settings, overrides):
    objects = helm.render({"ingress": {"enabled": True, "host": "a.test"}, "settings": overrides})
    settings = parse_settings(objects.resolve_env("api"))
    annotations = objects.select_kinds("Ingress")["api"]["metadata"]["annotations"]
    size = int(annotations["nginx.ingress.kubernetes.io/proxy-body-size"].removesuffix("m")) * 2**20
    assert 2**16 < size - max(settings.max_capture_bytes, settings.max_cloud_bytes) <= 2**21
    seconds = int(annotations["nginx.ingress.kubernetes.io/proxy-read-timeout"])
    assert seconds > settings.deadline_seconds


@pytest.mark.parametrize(("size", "gibibytes"), [("6Gi", 6), ("48Gi", 48), ("2Ti", 2048)])
def test_store_reserves_space_for_compaction(helm, size, gibibytes):
    arguments = helm.render({"store": {"persistence": {"size": size}}}).get_container("store")[
        "args"
    ]
    flags = dict(argument.split("=") for argument in arguments if "=" in argument)
    volume_gibibytes = int(flags["-master.volumeSizeLimitMB"]) / 1024
    assert (
        gibibytes / 2
        < int(flags["-volume.max"]) * volume_gibibytes
        <= gibibytes - 2 * volume_gibibytes
    )
    assert flags["-volume.minFreeSpace"] == "0"


def test_keda_triggers_count_queued_running_and_deferred_jobs(
    render_values, find_program, tmp_path
):
    objects = render_values("everything")
    assert "replicas" not in objects.select_kinds("Deployment")["reconstruct"]["spec"]
    triggers = objects.select_kinds("ScaledObject")["reconstruct"]["spec"]["triggers"]
    stream, deferred = (trigger["metadata"] for trigger in triggers)
    assert "consumerGroup" not in stream
    observed_depths = []

    def record_depths():
        observed_depths.append(
            (redis.client.xlen(stream["stream"]), redis.client.zcard(deferred["listName"]))
        )

    async def defer_job():
        handled = asyncio.Event()

        async def handle_message(message):
            record_depths()
            handled.set()
            raise RequeueMessage(delay_s=600)

        async with Queue(redis.url, "reconstruct") as queue:
            record_depths()
            await queue.put_message("job", {})
            record_depths()
            await queue.consume_messages(
                handle_message, concurrency=1, lease_s=60, stop_event=handled
            )
            record_depths()

    find_program("redis-server")
    with Sandbox(tmp_path) as sandbox:
        redis = sandbox.start_redis()
        asyncio.run(defer_job())
    assert observed_depths == [(0, 0), (1, 0), (1, 0), (0, 1)]


def test_network_policies_allow_only_required_connections(render_values):
    objects = render_values("default")
    pods = objects.pods | {"unrelated": {"metadata": {"labels": {}}}}

    def is_allowed(name, direction, peer, port):
        policies = [policy["spec"] for policy in objects.select_kinds("NetworkPolicy").values()]
        applicable_policies = [
            policy
            for policy in policies
            if matches_labels(policy["podSelector"]["matchLabels"], pods[name])
            and direction in policy["policyTypes"]
        ]
        return not applicable_policies or any(
            matches_labels(other["podSelector"].get("matchLabels", {}), pods[peer])
            for policy in applicable_policies
            for rule in policy.get(direction.lower(), [])
            if port in [entry["port"] for entry in rule["ports"]]
            for other in rule.get("from", rule.get("to", [{"podSelector": {}}]))
        )

    ports = [("api", 8000), ("segment", 9090), ("redis", 6379), ("store", 8333), ("store", 18333)]
    allowed = {
        (source, port)
        for source in pods
        for target, port in ports
        if is_allowed(source, "Egress", target, port)
        and is_allowed(target, "Ingress", source, port)
    }
    required = {(app, port) for app in APPS for port in (6379, 8333)}
    assert allowed == required | {("unrelated", 8000), ("unrelated", 9090)}


@pytest.mark.parametrize(
    ("values", "message_pattern"),
    [
        ({"settings": {"deadline": 5}}, "deadline"),
        ({"workers": {"segment": {"gpu": 1}}}, "gpu"),
        ({"redis": EXTERNAL["redis"] | {"password": ""}}, "set redis.password"),
        ({"redis": {"bundled": False, "password": "p"}}, "set redis.external.host"),
        ({"store": {"bundled": False}}, "set store.external.location"),
        ({"store": EXTERNAL["store"] | {"accessKeyId": ""}}, "set both"),
        ({"store": {"bundled": False, "external": {"location": "/store"}}}, "volumeMounts"),
        ({"store": {"bundled": False, "external": {"location": "/tmp/store"}}}, "volumeMounts"),
        ({"store": {"external": {"location": "s3://scans"}}}, "store.bundled=false"),
        ({"redis": {"external": {"host": "redis.test"}}}, "redis.bundled=false"),
        ({"store": {"persistence": {"size": "1Gi"}}}, "at least 6Gi"),
        ({"ingress": {"enabled": True}}, "set ingress.host"),
        (
            {
                "keda": {"enabled": True},
                "workers": {"segment": {"autoscaling": {"minReplicas": 9}}},
            },
            "above",
        ),
    ],
)
def test_invalid_values_are_rejected(helm, values, message_pattern):
    with pytest.raises(HelmError, match=message_pattern):
        helm.render(values)
