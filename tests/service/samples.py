"""Sample inputs. `VERSION_1_OBJECTS` is a released storage format and must not be edited."""

import asyncio
import io
import zipfile

import numpy as np

ANN_TENANT_ID = "49915e0d7d4b402e"
FINISHED_JOB_ID = "06628f1c2a4b00aaaaaaaaaaaaaaaaaa"
_KEY_HASH = "a7937b64b8caa58f03721bb6bacf5c78cb235febe0e70b1b84cd99541461a08e"  # of "first"
SPEC_RECORD = b"""{"version":1,"id":"06628f1c2a4b00aaaaaaaaaaaaaaaaaa","tenant":"49915e0d7d4b402e",
"created_at":"2027-01-04T10:00:00Z","request_id":"r1","options":{"steps":300,"seed":0},
"sha256":"2d711642b726b04401627ca9fbac32f5c8530fb1903cc4db02258717921a4881",
"key":"a7937b64b8caa58f03721bb6bacf5c78cb235febe0e70b1b84cd99541461a08e","warnings":["early"]}"""
_ATTEMPT_RECORD = b"""{"version":1,"number":2,"worker":"host/7/0a1b2c3d","state":"running",
"heartbeat":"2027-01-04T10:01:00Z","crashes":0,"cause":"its worker was lost",
"started_at":"2027-01-04T10:00:01Z","stage":"writing","progress":1.0,"step":300,"steps":300,
"seconds_left":0.5,"resumed_from_step":120,"warnings":["early","late"]}"""
_OUTCOME_RECORD = b"""{"version":1,"status":"succeeded","finished_at":"2027-01-04T10:01:02Z",
"error":null,"files":["report.json"],"run":%s}"""
VERSION_1_OBJECTS = {
    f"jobs/{ANN_TENANT_ID}/{FINISHED_JOB_ID}.json": SPEC_RECORD,
    f"keys/{ANN_TENANT_ID}/{_KEY_HASH}.json": SPEC_RECORD,
    f"data/{ANN_TENANT_ID}/{FINISHED_JOB_ID}/runs/000002.json": _ATTEMPT_RECORD,
    f"data/{ANN_TENANT_ID}/{FINISHED_JOB_ID}/results/000002/report.json": b'{"kept": true}',
    f"data/{ANN_TENANT_ID}/{FINISHED_JOB_ID}/end.json": _OUTCOME_RECORD % _ATTEMPT_RECORD,
}
FINISHED_JOB_URL = f"/reconstruct/{FINISHED_JOB_ID}"


def write_objects(store, objects):
    for key, data in objects.items():
        asyncio.run(store.write_object(key, data))


def encode_npz(arrays, raw_members=None):
    """Encode `arrays`. `raw_members` maps a member's filename to chunks that replace it."""
    buffer, raw_members = io.BytesIO(), raw_members or {}
    np.savez(buffer, **{k: v for k, v in arrays.items() if f"{k}.npy" not in raw_members})
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for filename, chunks in raw_members.items():
            with archive.open(filename, "w") as member:
                for chunk in chunks:
                    member.write(chunk)
    return buffer.getvalue()
