"""An embedded server and a cluster. A test that uses the `service` fixture runs on both."""

import asyncio
import io
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from models.datasets.synthetic.street import simulate_sweep
from models.js3c.serialisation.manifest import MANIFEST_FILENAME, STARTER_DIRECTORY, read_manifest
from models.spl.simulate.screen import SimulationConfig, simulate_screen
from tests.service.harness import SETTINGS, Service
from tests.support.servers import Sandbox
from workers.storage.object_store import ObjectStore


@pytest.fixture(scope="package")
def cloud():
    return simulate_sweep(0, beams=16, columns=128).points.tobytes()


@pytest.fixture(scope="package")
def capture_arrays():
    return simulate_screen(SimulationConfig.from_preset("tiny")).capture


@pytest.fixture(scope="package")
def capture(capture_arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **capture_arrays)
    return buffer.getvalue()


@pytest.fixture(scope="package")
def models_directory(tmp_path_factory):
    """A directory with the model `custom`, which is the starter with a default of three votes."""
    directory = tmp_path_factory.mktemp("models")
    shutil.copytree(STARTER_DIRECTORY, directory / "custom")
    manifest = replace(read_manifest(STARTER_DIRECTORY), votes=3)
    (directory / "custom" / MANIFEST_FILENAME).write_text(manifest.to_json())
    return directory


@pytest.fixture(scope="package")
def shared_sandbox(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("servers")) as sandbox:
        yield sandbox


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture
def redis(sandbox, find_program):
    """An empty Redis server without workers."""
    find_program("redis-server")
    return sandbox.start_redis()


@pytest.fixture(scope="package")
def s3(shared_sandbox, find_program):
    find_program("weed")
    server = shared_sandbox.start_s3()
    with pytest.MonkeyPatch.context() as patch:  # for an `ObjectStore` in the test process
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in server.settings.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="package")
def shared_embedded(shared_sandbox, models_directory):
    locations = {"store": shared_sandbox.directory / "store", "models": models_directory}
    return Service(shared_sandbox, SETTINGS | locations)


@pytest.fixture(scope="package")
def shared_cluster(shared_sandbox, models_directory, s3, find_program):
    find_program("redis-server")
    model_store = ObjectStore(f"{s3.bucket}/models")
    for path in (models_directory / "custom").iterdir():
        asyncio.run(model_store.write_object(f"custom/{path.name}", path))
    redis = shared_sandbox.start_redis()
    locations = {
        "redis_url": redis.url,
        "store": f"{s3.bucket}/store",
        "models": model_store.location,
        "XDG_CACHE_HOME": shared_sandbox.directory / "cache",
    }
    return Service(shared_sandbox, SETTINGS | s3.settings | locations, redis)


@pytest.fixture
def embedded(shared_embedded):
    yield shared_embedded
    shared_embedded.delete_all_jobs()


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.delete_all_jobs()


@pytest.fixture(params=["embedded", "cluster"])
def service(request):
    return request.getfixturevalue(request.param)
