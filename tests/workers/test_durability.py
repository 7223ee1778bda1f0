"""Local writes reach the disk before they are acknowledged, with or without hard links."""

import asyncio
import errno
import os
import re
import subprocess
import sys

import pytest

from tests.support.servers import ROOT
from workers.storage.object_store import ObjectStore

JOB_SCRIPT = """
import asyncio, os, pathlib, sys
from models.atomic_file import write_atomically
from workers.jobs.records import JobAttempt, JobOutcome, JobSpec
from workers.jobs.repository import JobKey, JobRepository
from workers.storage.object_store import ObjectStore

async def generate_chunks():
    yield b"capture"

async def run_job(directory):
    repository = JobRepository(store := ObjectStore(str(directory / "store")))
    key, attempt = JobKey.generate_for_tenant("0" * 16), JobAttempt(number=1)
    with write_atomically(path := directory / "new/report.json") as temporary_path:
        temporary_path.write_text("{}")
    for operation in (
        store.write_object(key.capture_key, generate_chunks()),
        repository.create_job(JobSpec(id=key.id, tenant=key.tenant, options={}, sha256="")),
        repository.create_attempt(key, attempt),
        store.write_object(key.get_results_prefix(1) + "/report.json", path),
        repository.finish_job(key, JobOutcome(status="succeeded", files=[path.name], run=attempt)),
    ):
        await operation
        os.access(directory, os.X_OK)  # marks the acknowledgement in the trace

asyncio.run(run_job(pathlib.Path(sys.argv[1])))
"""


def test_files_and_directories_are_synced_before_acknowledgement(find_program, tmp_path):
    trace_path = tmp_path / "trace"
    command = [find_program("strace"), "-f", "-y", "-z", "-s", "999", "-o", trace_path]
    command += ["-e", "trace=fsync,/^(rename|link|unlink|mkdir|f?access)"]
    subprocess.run([*command, sys.executable, "-c", JOB_SCRIPT, tmp_path], cwd=ROOT, check=True)
    synced_files, unsynced_directories, published_paths, barrier_count = set(), set(), [], 0
    for name, arguments in re.findall(r"^\d+ +(\w+)\((.*)", trace_path.read_text(), re.MULTILINE):
        paths = re.findall(rf'["<]({re.escape(str(tmp_path))}[^">]*)', arguments)
        if (paths and "X_OK" in arguments) or (
            name.startswith("unlink") and '/capture"' in arguments
        ):
            assert not unsynced_directories
            barrier_count += 1
        elif paths and name == "fsync":
            synced_files.add(paths[0])
            unsynced_directories.discard(paths[0])
        elif paths and name.startswith(("rename", "link", "mkdir")):
            unsynced_directories.add(paths[-1].rpartition("/")[0])
            if not name.startswith("mkdir"):
                assert paths[0] in synced_files
                published_paths.append(paths[-1])
    assert (len(published_paths), barrier_count) == (7, 6)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_exactly_one_concurrent_create_succeeds(tmp_path, monkeypatch, has_hard_links):
    def reject_link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if not has_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    store = ObjectStore(str(tmp_path))

    async def run_scenario():
        writes = (store.create_object("a/key", bytes([index])) for index in range(8))
        successes = await asyncio.gather(*writes)
        assert successes.count(True) == 1
        assert await store.read_object("a/key") == bytes([successes.index(True)])
        assert list(await store.list_objects("")) == ["a/key"]

    asyncio.run(run_scenario())
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["key"]
