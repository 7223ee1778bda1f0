"""Real servers on loopback, run as subprocesses for the duration of a `with` block.

    with Sandbox(tmp_path) as sandbox:
        server = sandbox.start_server(api_keys="ann:secret").wait_until_ready()
        server.http.get("/models", headers=make_auth_headers("secret"))

Keyword arguments are settings: `deadline_seconds=5` sets ECHOSWEEP_DEADLINE_SECONDS.
"""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import httpx
import psutil
import redis

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 300.0  # The first start compiles kernels, possibly on a loaded machine.


def wait_until[T](
    probe: Callable[[], T | None], description: str, timeout_s: float = TIMEOUT_S
) -> T:
    """Poll `probe` and return its first truthy result. Raise TimeoutError after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_s:g} s waiting for: {description}")
        time.sleep(0.05)
    return result


def make_auth_headers(secret: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {secret}"}


def find_free_ports(count: int) -> list[int]:
    """Return `count` free ports below the ephemeral range, so that no client socket takes one."""
    ports: set[int] = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


class Process:
    """A subprocess whose standard output and standard error go to the file `log`."""

    def __init__(self, command: Sequence[object], env: Mapping[str, str], log: Path) -> None:
        self.command, self.env, self.log = [str(argument) for argument in command], env, log
        self.start()

    def start(self) -> None:
        with self.log.open("wb") as output:
            self.popen = subprocess.Popen(
                self.command, env=self.env, cwd=self.log.parent, stdout=output, stderr=output
            )

    @property
    def pid(self) -> int:
        return self.popen.pid

    def list_children(self) -> list[psutil.Process]:
        return psutil.Process(self.pid).children()

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    def terminate(self) -> int:
        """Send SIGTERM, and return the exit status."""
        self.popen.send_signal(signal.SIGTERM)
        return self.popen.wait(TIMEOUT_S)

    def wait_until[T](self, probe: Callable[[], T | None], description: str) -> T:
        """Poll like `wait_until`, but raise RuntimeError with the log if the process exits."""

        def probe_while_running() -> T | None:
            has_exited = self.popen.poll() is not None
            if not (result := probe()) and has_exited:
                log_tail = self.log.read_text()[-4000:]
                raise RuntimeError(
                    f"the process exited while waiting for {description}:\n{log_tail}"
                )
            return result

        return wait_until(probe_while_running, description)


class EchosweepProcess(Process):
    """An `echosweep` command. The `url` of a worker is that of its probe server."""

    def read_events(self, name: str | None = None) -> list[dict[str, Any]]:
        lines = self.log.read_text().split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if name in (None, event["event"])]

    @cached_property
    def url(self) -> str:
        name = "listening" if "serve" in self.command else "probes listening"
        return str(self.wait_until(lambda: self.read_events(name), name)[0]["url"])

    @cached_property
    def http(self) -> httpx.Client:
        return httpx.Client(base_url=self.url, timeout=TIMEOUT_S, trust_env=False, verify=False)

    def find_compute_process(self, queue: str) -> psutil.Process | None:
        """Return the current compute process of `queue`, or None if there is none."""
        target = {
            "segment": "segmentation.compute:serve_batches",
            "reconstruct": "reconstruction.compute:run_job",
        }
        for child in self.list_children():
            with suppress(psutil.Error):
                if f"workers.{target[queue]}" in child.cmdline():
                    return child
        return None

    def wait_until_ready(self) -> Self:
        self.wait_until(lambda: self.read_events("ready"), "the ready event")
        return self


class Redis(Process):
    """A password-protected Redis server without persistence."""

    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        (port,) = find_free_ports(1)
        self.password = "redis-test-password"
        self.url = f"redis://:{self.password}@127.0.0.1:{port}/0"
        self.client = redis.Redis.from_url(self.url)
        flags = ["--bind", "127.0.0.1", "--port", port, "--requirepass", self.password]
        super().__init__(
            ["redis-server", *flags, "--save", ""], env, directory / f"redis-{port}.log"
        )

    def start(self) -> None:
        """Start the server. After `kill`, it restarts with an empty database."""
        super().start()
        self.wait_until(lambda: b"Ready to accept" in self.log.read_bytes(), "Redis readiness")

    def list_keys(self) -> set[str]:
        return {key.decode() for key in self.client.scan_iter()}


class S3(Process):
    """A SeaweedFS server with one bucket. `settings` holds the AWS_* variables of a client."""

    bucket = "s3://echosweep"

    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        port_flags = [
            f"{component}.port{suffix}"
            for component in ("master", "volume", "filer", "s3")
            for suffix in ("", ".grpc")
        ]
        ports = dict(zip(port_flags, find_free_ports(len(port_flags)), strict=True))
        data = directory / f"s3-{ports['s3.port']}"
        data.mkdir()
        self.settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "echosweep-test",
            "AWS_SECRET_ACCESS_KEY": "s3-test-secret",
            "AWS_REGION": "us-east-1",
        }
        flags = {
            "dir": data,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3": "true",
            "s3.ip.bind": "127.0.0.1",
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            **ports,
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        super().__init__(command, {**env, **self.settings}, data / "log")
        filer = f"http://127.0.0.1:{ports['filer.port']}"

        def create_bucket() -> bool:
            with suppress(httpx.TransportError):
                http.get(self.settings["AWS_ENDPOINT_URL"])
                return http.put(f"{filer}/buckets/echosweep/.keep", content=b"-").is_success
            return False

        with httpx.Client(trust_env=False, verify=False, timeout=30) as http:
            self.wait_until(create_bucket, "SeaweedFS readiness")
        self._ports = list(ports.values())

    def kill(self) -> None:
        super().kill()
        for port in self._ports:  # SeaweedFS creates its sockets in /tmp and ignores TMPDIR.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()


class Sandbox:
    """A context manager that starts servers in `directory` and kills them on exit."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._processes: list[Process] = []
        (directory / "tmp").mkdir(parents=True, exist_ok=True)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("ECHOSWEEP_", "AWS_", "OTEL_"))
            and not name.lower().endswith("_proxy")
        }
        self.env = inherited | {
            "PYTHONPATH": str(ROOT),
            "TMPDIR": str(directory / "tmp"),
            "ECHOSWEEP_STORE": str(directory / "store"),
            "ECHOSWEEP_PRECOMPILE": "false",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self._processes):
            if process.popen.poll() is None:
                for child in process.list_children():  # A suspended child cannot detect the exit.
                    with suppress(psutil.Error):
                        child.kill()
            process.kill()

    def start_server(self, **settings: object) -> EchosweepProcess:
        return self.start_echosweep("serve", "--port", "0", **settings)

    def start_worker(self, queue: str, **settings: object) -> EchosweepProcess:
        return self.start_echosweep("worker", "--queue", queue, "--metrics-port", "0", **settings)

    def start_echosweep(self, *arguments: str, **settings: object) -> EchosweepProcess:
        """Start an `echosweep` command. Uppercase names in `settings` get no ECHOSWEEP_ prefix."""
        env = self.env | {
            name if name.isupper() else f"ECHOSWEEP_{name.upper()}": str(value)
            for name, value in settings.items()
        }
        log = self.directory / f"{arguments[0]}-{len(self._processes)}.log"
        process = EchosweepProcess([sys.executable, "-m", "service.cli", *arguments], env, log)
        self._processes.append(process)
        return process

    def start_redis(self) -> Redis:
        self._processes.append(server := Redis(self.directory, self.env))
        return server

    def start_s3(self) -> S3:
        self._processes.append(server := S3(self.directory, self.env))
        return server
