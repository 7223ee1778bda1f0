"""Helpers that run Helm on the chart and query the rendered objects."""

import base64
import json
import os
import re
import subprocess

import yaml

from tests.support.servers import ROOT

CHART = ROOT / "deploy/helm/echosweep"
APPS = ("api", "segment", "reconstruct")
WORKLOADS = ("Deployment", "StatefulSet")

PASSWORD = "p@ss: w/rd+#%é"
EXTERNAL = {
    "redis": {
        "bundled": False,
        "password": PASSWORD,
        "external": {"host": "redis.test", "port": 6380, "database": 2, "username": "ann@lab"},
    },
    "store": {
        "bundled": False,
        "accessKeyId": "id",
        "secretAccessKey": "secret",
        "external": {"location": "s3://scans/echosweep", "endpoint": "https://s3.test"},
    },
}
_SCHEDULING = {
    "nodeSelector": {"pool": "lidar"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "podAnnotations": {"team": "perception"},
    "podLabels": {"cost": "42"},
}
_MONITORING = [{"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}]
VALUES = {
    "default": {},
    "external": EXTERNAL | {"keda": {"enabled": True}},
    "everything": {
        "image": {"repository": "images.test/echosweep", "tag": "7", "pullSecrets": ["pull"]},
        "settings": {"max_capture_bytes": 2**34, "deadline_seconds": 300.5, "engine": "auto"},
        "api": _SCHEDULING | {"maxUnavailable": "50%"},
        "workers": {
            "segment": _SCHEDULING
            | {"gpus": 1, "env": [{"name": "ECHOSWEEP_ENGINE", "value": "onnx"}]},
            "reconstruct": {
                "gpus": 1,
                "gpuResource": "nvidia.com/mig-1g.10gb",
                "autoscaling": {"minReplicas": 0},
            },
        },
        "redis": _SCHEDULING,
        "store": _SCHEDULING | {"persistence": {"storageClass": "fast"}},
        "keda": {"enabled": True},
        "ingress": {"enabled": True, "host": "lidar.test", "className": "a", "tlsSecret": "tls"},
        "networkPolicy": {"apiFrom": _MONITORING, "metricsFrom": _MONITORING},
    },
    "own-secrets": {
        "auth": {"existingSecret": "keys"},
        "redis": {"bundled": False, "existingSecret": "queue"},
        "store": {"bundled": False, "external": {"location": "/store"}},
        "volumes": [{"name": "store", "persistentVolumeClaim": {"claimName": "shared"}}],
        "volumeMounts": [{"name": "store", "mountPath": "/store"}],
        "networkPolicy": {"egress": [{"ports": [{"port": 6379}]}], "metricsFrom": []},
    },
    "bare": {
        "listenAddress": "::",
        "podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": None},
        "store": {"persistence": {"enabled": False}},
        "networkPolicy": {"enabled": False},
        "service": {"type": "LoadBalancer", "port": 80},
    },
}


class HelmError(Exception):
    pass


class Helm:
    """A Helm client that keeps its files in `directory` and uses only the kubeconfig there."""

    def __init__(self, executable, directory):
        self.executable, self.directory = executable, directory
        self.kubeconfig = directory / "kubeconfig"
        self.env = {"PATH": os.environ["PATH"], "HOME": directory, "KUBECONFIG": self.kubeconfig}

    def __call__(self, *arguments, values=None):
        if values is not None:
            arguments = (*arguments, "--values", "-")
        result = subprocess.run(
            [self.executable, *arguments],
            input=json.dumps(values),
            env=self.env,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise HelmError(result.stdout + result.stderr)
        return result.stdout

    def render(self, values, release="echosweep"):
        text = self("template", release, CHART, "--namespace", "lidar", values=values)
        return ReleaseObjects(filter(None, yaml.load_all(text, yaml.CSafeLoader)))


class ReleaseObjects(list):
    """A release's Kubernetes objects."""

    def select_kinds(self, *kinds):
        """Return the objects of the given `kinds`, keyed by component."""
        matches = [item for item in self if item["kind"] in kinds]
        return {item["metadata"]["labels"]["app.kubernetes.io/component"]: item for item in matches}

    @property
    def pods(self):
        return {
            name: item["spec"]["template"] for name, item in self.select_kinds(*WORKLOADS).items()
        }

    @property
    def secrets(self):
        """The decoded values, keyed by Secret name and key."""
        return {
            (secret["metadata"]["name"], key): base64.b64decode(value).decode()
            for secret in self.select_kinds("Secret").values()
            for key, value in secret["data"].items()
        }

    def get_container(self, component):
        (container,) = self.pods[component]["spec"]["containers"]
        return container

    def resolve_env(self, component):
        """Return a container's environment variables, resolved as the kubelet resolves them."""
        env = {}
        for entry in self.get_container(component)["env"]:
            assert entry["name"] not in env, "server-side apply rejects a duplicate name"
            if source := entry.get("valueFrom", {}).get("secretKeyRef"):
                env[entry["name"]] = self.secrets[source["name"], source["key"]]
            else:
                env[entry["name"]] = expand_variables(entry["value"], env)
        return env


def expand_variables(text, env):
    return re.sub(r"\$\((\w+)\)", lambda match: env.get(match[1], match[0]), text)


def matches_labels(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()
