"""Runs a release's pods as processes, with their own commands, variables, ports and probes.

Each pod has a network namespace on an isolated bridge, and a read-only root that
holds the system's programs, its volumes, and the package as the Dockerfile installs it. The
checkout is not in it. Root switches to the pod's user; any other user is mapped to it.
The API pod can import only the libraries of the `api` dependency group.
"""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.deploy.chart import APPS, expand_variables, matches_labels
from tests.deploy.image import Image, copy_sources, link_api_libraries, read_image
from tests.support.servers import TIMEOUT_S, Process

PROGRAMS = ("bwrap", "curl", "ip", "nsenter", "redis-server", "setpriv", "unshare", "weed")
IS_ROOT = os.geteuid() == 0
UNSHARE = ["unshare", "--net", *([] if IS_ROOT else ["--map-root-user"])]
INSTALL = "/opt/echosweep"

_LIBRARIES = sysconfig.get_path("purelib")
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/ssl", "/etc/pki")


class Network:
    """A network namespace, which exists until the standard input of its `cat` closes."""

    def __init__(self, stack, unshare):
        command = [*unshare, "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert stack.enter_context(holder).stdout.readline()
        self.pid = holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net"]
        self.enter += [] if IS_ROOT else ["--user", "--preserve-credentials"]

    def run_ip_commands(self, *lines):
        command = [*self.enter, "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)


class Node(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.pods = directory, {}

    def start_pods(self, objects):
        """Start one pod of each workload concurrently, as a cluster does."""
        self._install_package()
        self.network = Network(self, UNSHARE)
        self.network.run_ip_commands(
            "link add name hub up type bridge", "address add 192.0.2.1/24 dev hub"
        )
        for number, name in enumerate(objects.pods, 2):
            self.pods[name] = Pod(self, name, f"192.0.2.{number}")
        hosts = ["127.0.0.1 localhost"]
        for service in objects.select_kinds("Service").values():
            selector, (port,) = service["spec"]["selector"], service["spec"]["ports"]
            (name,) = [name for name, pod in objects.pods.items() if matches_labels(selector, pod)]
            # There is no kube-proxy to translate ports.
            assert port["port"] == _get_ports(objects.get_container(name))[port["targetPort"]]
            hosts.append(f"{self.pods[name].address} {service['metadata']['name']}")
        (self.directory / "hosts").write_text("\n".join([*hosts, ""]))
        for pod in self.pods.values():
            pod.start(objects)

    def run_curl(self, url, *arguments):
        """Return the status and body of a request from the node. Status 0 means no response."""
        command = ["curl", "-qs", "--noproxy", "*", "-m", str(TIMEOUT_S), "-w", "%{http_code}"]
        output = subprocess.run(
            [*self.network.enter, *command, *arguments, url], stdout=subprocess.PIPE
        ).stdout
        return int(output[-3:]), output[:-3]

    def _install_package(self):
        """Install the package for both image targets, with the test environment's libraries."""
        prefix, source = self.directory / "install-cpu", self.directory / "source"
        copy_sources(source)
        venv.create(prefix, symlinks=True, with_pip=True)
        (next(prefix.glob("lib/*/site-packages")) / "libraries.pth").write_text(_LIBRARIES)
        mounts = ["--tmpfs", "/tmp", "--bind", prefix, INSTALL, "--bind", source, "/src"]
        pip = [f"{INSTALL}/bin/python", "-m", "pip", "--isolated", "install", "--quiet"]
        flags = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
        command = [*_build_bwrap_command(mounts), *pip, *flags, "--no-cache-dir", "/src"]
        subprocess.run(command, check=True)

        api_prefix = shutil.copytree(prefix, self.directory / "install-api", symlinks=True)
        site_packages = next(api_prefix.glob("lib/*/site-packages"))
        (site_packages / "libraries.pth").unlink()
        link_api_libraries(site_packages)


class Pod:
    def __init__(self, node, name, address):
        self.node, self.name, self.address = node, name, address
        self._target = "api" if name == "api" else "cpu"
        self.network = Network(node, [*node.network.enter, "unshare", "--net"])
        node.network.run_ip_commands(
            f"link add name {name} up master hub type veth peer name eth0 netns {self.network.pid}"
        )
        self.network.run_ip_commands(
            "link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0"
        )

    def start(self, objects):
        """Start the container. Its volumes persist across `stop` and `start`."""
        self.container = container = objects.get_container(self.name)
        image = (
            read_image(self._target)
            if self.name in APPS
            else _create_image_for_program(container["command"][0])
        )
        env = objects.resolve_env(self.name)
        command = [*container.get("command", image.entrypoint), *container["args"]]
        user = objects.pods[self.name]["spec"]["securityContext"]
        self._container_command = self._build_container_command(
            image, image.env | env, user["runAsUser"], user["runAsGroup"]
        )
        self.process = Process(
            [*self._container_command, *(expand_variables(argument, env) for argument in command)],
            os.environ,
            self.node.directory / f"{self.name}.log",
        )
        self.node.callback(_kill_container, self.process)

    def wait_until_ready(self):
        for probe_type in ("startupProbe", "readinessProbe", "livenessProbe"):
            if probe := self.container.get(probe_type):
                self.process.wait_until(
                    lambda probe=probe: self._run_probe(probe), f"{self.name}'s {probe_type}"
                )
        return self

    def run_command(self, *command):
        return subprocess.run([*self._container_command, *command], capture_output=True, text=True)

    def get_url(self, port, path=""):
        return f"http://{self.address}:{_get_ports(self.container).get(port, port)}{path}"

    @property
    def main_process(self):
        """The container's process 1."""
        return self.process.list_children()[0]

    def stop(self, number=signal.SIGTERM):
        """Send a signal, and return the exit status."""
        self.main_process.send_signal(number)
        return self.process.popen.wait(TIMEOUT_S)

    def _run_probe(self, probe):
        if "exec" in probe:
            return self.run_command(*probe["exec"]["command"]).returncode == 0
        if get := probe.get("httpGet"):
            return self.node.run_curl(self.get_url(get["port"], get["path"]))[0] == 200
        port = _get_ports(self.container)[probe["tcpSocket"]["port"]]
        connect = [*self.node.network.enter, "bash", "-c", f": >/dev/tcp/{self.address}/{port}"]
        return subprocess.run(connect, capture_output=True).returncode == 0

    def _build_container_command(self, image, env, uid, gid):
        directory, workdir = self.node.directory, self.container.get("workingDir", image.workdir)
        options = [
            "--dir",
            workdir,
            "--chdir",
            workdir,
            "--ro-bind",
            directory / "hosts",
            "/etc/hosts",
        ]
        options += ["--ro-bind", directory / f"install-{self._target}", INSTALL]
        for mount in self.container.get("volumeMounts", []):
            volume = directory / f"{self.name}-{mount['name']}"
            volume.mkdir(exist_ok=True)
            volume.chmod(0o777)
            options += ["--bind", volume, mount["mountPath"]]
        for name, value in env.items():
            options += ["--setenv", name, value]
        setpriv_command = []
        if IS_ROOT:
            setpriv_command = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        else:
            options += ["--unshare-user", "--uid", uid, "--gid", gid, "--cap-drop", "ALL"]
        return [*self.network.enter, *_build_bwrap_command(options), *setpriv_command]


def _build_bwrap_command(options):
    """Return a bwrap command. It recreates parent directories, so a private home is traversable."""
    mounted_paths = [*_SYSTEM, sys.base_prefix, _LIBRARIES]
    for name in ("curl", "redis-server", "weed"):
        path = Path(shutil.which(name))
        mounted_paths += [path.parent, path.resolve().parent, path.resolve().parents[1] / "lib"]
    command = ["bwrap", "--clearenv", "--unshare-pid", "--as-pid-1", "--proc", "/proc"]
    command += ["--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"]
    command += ["--dir", "/etc", "--dir", Path(INSTALL).parent, *options]
    for path in filter(Path.exists, dict.fromkeys(map(Path, mounted_paths))):
        command += ["--dir", path.parent, "--ro-bind", path, path]
    return [*map(str, command), "--remount-ro", "/"]


def _create_image_for_program(program):
    return Image(env={"PATH": f"{Path(shutil.which(program)).parent}:{Image().env['PATH']}"})


def _get_ports(container):
    return {port["name"]: port["containerPort"] for port in container["ports"]}


def _kill_container(process):
    """Kill a container's process 1, which terminates all of its other processes."""
    if process.popen.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for child in process.list_children():
                child.kill()
    process.kill()
