import pytest
from echosweep_client import Client

from models.datasets.synthetic.street import simulate_sweep
from models.spl.simulate.screen import SimulationConfig, simulate_screen
from tests.client.proxy import FaultInjectingProxy
from tests.support.servers import Sandbox


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("server")) as sandbox:
        api_keys = "ann:ann-key,bob:bøb-key"
        yield sandbox.start_server(
            api_keys=api_keys, tenant_requests=2, max_cloud_bytes=2**21
        ).wait_until_ready()


@pytest.fixture(scope="package")
def client(server):
    with Client(server.url, "ann-key") as client:
        yield client


@pytest.fixture
def proxy(server):
    with FaultInjectingProxy(server.http) as proxy:
        yield proxy


@pytest.fixture(scope="package")
def points():
    return simulate_sweep(beams=16, columns=128).points


@pytest.fixture(scope="package")
def capture():
    return simulate_screen(
        SimulationConfig.from_preset("tiny", views=2, rows=12, columns=16)
    ).capture
