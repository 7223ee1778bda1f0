"""The chart on a real kube-apiserver with etcd. No kubelet runs, so pods are admitted only."""

import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.deploy.chart import APPS, CHART, VALUES, WORKLOADS, Helm, HelmError, ReleaseObjects
from tests.support.servers import Process, find_free_ports, make_auth_headers


def create_certificate(openssl, directory):
    """Write a self-signed certificate for 127.0.0.1, and return the key's path and its own."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    flags = "-x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [openssl, "req", *flags.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return key, certificate


def make_etcd_flags(client_url, peer_url):
    return {
        "listen-client-urls": client_url,
        "advertise-client-urls": client_url,
        "listen-peer-urls": peer_url,
        "initial-advertise-peer-urls": peer_url,
        "initial-cluster": f"default={peer_url}",
    }


def write_kubeconfig(path, url, certificate, token):
    access = {"server": url, "certificate-authority": str(certificate)}
    config = {
        "clusters": [{"name": "test", "cluster": access}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path.write_text(json.dumps(config))


class Cluster(ExitStack):
    def start_servers(self, find_program, directory):
        client, peer, port = find_free_ports(3)
        etcd, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        url, token = f"https://127.0.0.1:{port}", secrets.token_hex()
        key, certificate = create_certificate(find_program("openssl"), directory)
        (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")

        def start_process(name, flags):
            command = [find_program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
            process = Process(command, {"PATH": os.environ["PATH"]}, directory / f"{name}.log")
            self.callback(process.kill)
            return process

        start_process("etcd", make_etcd_flags(etcd, peers))
        server = start_process(
            "kube-apiserver",
            {
                "etcd-servers": etcd,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "endpoint-reconciler-type": "none",
                "secure-port": port,
                "tls-cert-file": certificate,
                "tls-private-key-file": key,
                "token-auth-file": directory / "tokens.csv",
                "service-account-issuer": url,
                "service-account-key-file": key,
                "service-account-signing-key-file": key,
                "service-cluster-ip-range": "192.0.2.0/24",
            },
        )
        ssl_context = ssl.create_default_context(cafile=certificate)
        self.http = self.enter_context(
            httpx.Client(
                base_url=url,
                headers=make_auth_headers(token),
                verify=ssl_context,
                trust_env=False,
                timeout=60,
            )
        )
        self.helm = Helm(find_program("helm"), directory)
        write_kubeconfig(self.helm.kubeconfig, url, certificate, token)

        def is_ready():
            with suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        server.wait_until(is_ready, "kube-apiserver readiness")

    def create_object(self, path, item, **query):
        reply = self.http.post(path, json=item, params={"fieldValidation": "Strict", **query})
        assert reply.is_success, reply.text


class Release:
    """A Helm release in a new namespace that enforces the strictest Pod Security Standard."""

    def __init__(self, cluster, name="echosweep"):
        self.cluster, self.name, self.namespace = cluster, name, f"n{secrets.token_hex(4)}"
        self.core = f"/api/v1/namespaces/{self.namespace}"
        self.apps = f"/apis/apps/v1/namespaces/{self.namespace}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.create_object(
            "/api/v1/namespaces", {"metadata": {"name": self.namespace, "labels": labels}}
        )
        cluster.create_object(f"{self.core}/serviceaccounts", {"metadata": {"name": "default"}})

    def run_helm(self, subcommand, *arguments, values=None):
        return self.cluster.helm(
            subcommand, self.name, *arguments, "-n", self.namespace, values=values
        )

    def apply_values(self, values):
        self.run_helm("upgrade", CHART, "--install", "--reset-values", values=values)
        return self.list_objects()

    def list_objects(self):
        objects = ReleaseObjects()
        groups = {self.core: ["Secret", "PersistentVolumeClaim"], self.apps: WORKLOADS}
        for group, kinds in groups.items():
            for kind in kinds:
                query = {"labelSelector": "app.kubernetes.io/name=echosweep"}
                reply = self.cluster.http.get(f"{group}/{kind.lower()}s", params=query)
                objects += [item | {"kind": kind} for item in reply.json()["items"]]
        return objects


@pytest.fixture(scope="module")
def cluster(find_program, tmp_path_factory):
    with Cluster() as cluster:
        cluster.start_servers(find_program, tmp_path_factory.mktemp("cluster"))
        # KEDA's kinds, without its schemas.
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1alpha1", "served": True, "storage": True}
        for kind in ("ScaledObject", "TriggerAuthentication"):
            plural = f"{kind.lower()}s"
            spec = {"group": "keda.sh", "scope": "Namespaced"}
            spec["names"] = {"kind": kind, "plural": plural}
            spec["versions"] = [version | {"schema": {"openAPIV3Schema": schema}}]
            cluster.create_object(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                {"metadata": {"name": f"{plural}.keda.sh"}, "spec": spec},
            )
        yield cluster


def list_restarted_pods(before, after):
    return {name for name, pod in after.pods.items() if pod != before.pods[name]}


@pytest.mark.parametrize("name", VALUES)
def test_chart_installs_and_pods_are_admitted(cluster, name):
    # The longest name that Helm allows, and one that could not name a Service.
    release = Release(cluster, "echosweep" if name == "default" else "0." + "x" * 51)
    objects = release.apply_values(VALUES[name])
    assert set(APPS) <= set(objects.pods)
    for component, pod in objects.pods.items():
        pod["metadata"]["name"] = component
        cluster.create_object(f"{release.core}/pods", pod, dryRun="All")


def test_generated_secrets_survive_upgrades_and_a_rollback(cluster):
    release = Release(cluster)
    first = release.apply_values({})
    assert len(first.secrets) == 5
    unchanged = release.apply_values({})
    assert (unchanged.secrets, list_restarted_pods(first, unchanged)) == (first.secrets, set())
    newer = release.apply_values({"image": {"tag": "next"}, "keda": {"enabled": True}})
    assert (newer.secrets, list_restarted_pods(first, newer)) == (first.secrets, set(APPS))
    release.run_helm("rollback", "1")
    rolled_back = release.list_objects()
    assert (rolled_back.secrets, list_restarted_pods(first, rolled_back)) == (first.secrets, set())


def test_changed_secret_restarts_its_consumers_and_persists(cluster):
    release = Release(cluster)
    first = release.apply_values({})
    with_keys = release.apply_values({"auth": {"apiKeys": "ann:one,bob:two"}})
    assert list_restarted_pods(first, with_keys) == {"api"}
    last = release.apply_values({"redis": {"password": "another"}})
    assert list_restarted_pods(with_keys, last) == {*APPS, "redis"}
    assert last.resolve_env("api")["ECHOSWEEP_API_KEYS"] == "ann:one,bob:two"
    assert last.resolve_env("redis")["REDISCLI_AUTH"] == "another"
    with pytest.raises(HelmError, match="would delete"):
        release.apply_values({"auth": {"existingSecret": "echosweep-auth"}})
    assert release.list_objects().secrets == last.secrets


def test_the_volume_outlives_the_release(cluster):
    release = Release(cluster)
    claim = release.apply_values({}).select_kinds("PersistentVolumeClaim")["store"]
    release.run_helm("uninstall")
    assert release.list_objects() == [claim]
    reinstalled_claim = release.apply_values({}).select_kinds("PersistentVolumeClaim")["store"]
    assert reinstalled_claim["metadata"]["uid"] == claim["metadata"]["uid"]
