import os
import subprocess
import sys

import laspy
import numpy as np
import pytest
from echosweep_client import (
    AuthError,
    Client,
    InputError,
    NotFoundError,
    ReconstructOptions,
    SegmentOptions,
    ServerWarning,
)

from tests.support.servers import ROOT, make_auth_headers

pytestmark = pytest.mark.filterwarnings("ignore::echosweep_client.ServerWarning")


def test_each_input_type_matches_http_response(server, client, points, tmp_path):
    expected = server.http.post(
        "/segment", content=points.tobytes(), headers=make_auth_headers("ann-key")
    ).json()
    unusual_path = tmp_path / 'straße "1"\n.BIN'
    points.tofile(unusual_path)
    np.savetxt(tmp_path / "scan.csv", points, delimiter=",")
    reversed_records = np.rec.fromarrays(points.T[::-1], names="intensity,z,y,x")

    class DataFrameStub:
        columns = reversed_records.dtype.names

        def to_records(self, index):
            return reversed_records

    arrays = [
        points,
        np.asfortranarray(points),
        points.tolist(),
        reversed_records[[*"xyz", "intensity"]],
        DataFrameStub(),
    ]
    for cloud in [*arrays, points.tobytes(), unusual_path, str(tmp_path / "scan.csv")]:
        result = client.segment(cloud)
        assert result.labels.tolist() == expected["labels"]
    np.testing.assert_allclose(result.confidence, expected["confidence"], atol=1e-6)
    assert (result.classes, result.counts) == (expected["classes"], expected["counts"])
    assert (
        result.mask("road", "car").sum() == expected["counts"]["road"] + expected["counts"]["car"]
    )
    assert result.model["digest"] == client.models()["starter"]["digest"]
    with pytest.raises(ValueError, match="unknown class 'raod'"):
        result.mask("raod")


def test_options_are_sent_and_warnings_are_emitted(client, points):
    box = np.array([-6, -6, -3, 6, 6, 3])
    with pytest.warns(ServerWarning) as warning_records:
        result = client.segment(points, votes=2, logits=True, ego_box=box, units=None)
    assert [str(warning.message) for warning in warning_records] == result.warnings
    assert warning_records[0].filename == __file__
    assert np.array_equal(result.labels == -1, (abs(points[:, :3]) <= box[3:]).all(axis=1))
    assert result.logits.shape == (len(points), 19)
    assert result.model["votes"] == 2


def test_masked_points_are_invalid(client, points):
    mask = np.arange(len(points)) % 7 == 0
    table = np.ma.array(points, mask=np.repeat(mask[:, None], 4, axis=1))
    records = np.ma.array(np.array(np.rec.fromarrays(points.T, names="x,y,z,intensity")), mask=mask)
    for cloud in (table, records):
        assert np.array_equal(client.segment(cloud).labels == -1, mask)


def test_typed_options_match_openapi_parameters(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for path, options in (("/segment", SegmentOptions), ("/reconstruct", ReconstructOptions)):
        parameter_names = {
            p["name"] for p in paths[path]["post"]["parameters"] if p["in"] == "query"
        }
        assert parameter_names - {"output", "upload"} == set(options.__annotations__)


def test_output_extension_selects_format(client, points, tmp_path):
    result = client.segment(points)
    raw_ids = np.take(result.raw_ids, result.labels)
    assert np.array_equal(
        laspy.read(client.segment_to(points, tmp_path / "a/b.LAZ")).label, raw_ids
    )
    np.save(tmp_path / "scan.npy", points)
    with pytest.raises(InputError, match="is the input"):
        client.segment_to(tmp_path / "scan.npy", tmp_path / "a/../scan.npy")
    (tmp_path / "existing.ply").write_text("original")
    with pytest.raises(InputError):
        client.segment_to(b"ply\nbroken", tmp_path / "existing.ply")
    assert (tmp_path / "existing.ply").read_text() == "original"


def test_errors_carry_detail_status_and_code(client, points):
    with pytest.raises(InputError, match=r"votes.*99") as error_info:
        client.segment(points, votes=99)
    assert (error_info.value.status, bool(error_info.value.request_id)) == (422, True)
    with pytest.raises(InputError) as error_info:  # The response precedes the end of the upload.
        client.segment(np.ones((3_000_000, 4), np.float32))
    assert error_info.value.code == "limit_exceeded"
    with pytest.raises(NotFoundError, match="starter"):
        client.segment(points, model="absent")
    with pytest.raises(InputError, match="array of numbers"):
        client.segment({"x": 1})
    with pytest.raises(InputError, match="different lengths"):
        client.segment([[1, 2, 3], [1, 2]])
    with pytest.raises(InputError, match="segment_to"):
        client.segment(points, output="ply")


def test_api_key_is_read_from_environment_and_never_in_errors(server, monkeypatch):
    monkeypatch.setenv("ECHOSWEEP_URL", server.url)
    monkeypatch.setenv("ECHOSWEEP_API_KEY", "bøb-key\n")
    with Client() as client:
        assert "starter" in client.models()
    for key in ("wrong-secret", "wrong-secret\r\nX: y", ""):
        with pytest.raises(AuthError) as error_info, Client(api_key=key) as client:
            client.models()
        assert "wrong-secret" not in str(error_info.value)


def test_client_has_no_side_effects_and_no_server_imports(server):
    code = (
        "import multiprocessing, sys, threading, echosweep_client; "
        "client = echosweep_client.Client(sys.argv[1], 'ann-key'); "
        "echosweep_client.progress.ProgressBar(True).close(); client.models(); "
        "assert multiprocessing.get_start_method(allow_none=True) is None; "
        "assert threading.active_count() == 1; print(*sys.modules)"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT / "client")}
    output = subprocess.check_output([sys.executable, "-c", code, server.url], env=env, text=True)
    assert not set(output.split()) & {"models", "service", "workers", "torch", "pydantic"}


def test_server_does_not_import_client():
    sources = [
        path
        for package in ("models", "service", "workers")
        for path in (ROOT / package).rglob("*.py")
    ]
    assert not [path for path in sources if "echosweep_client" in path.read_text()]
