import asyncio
import inspect

import numpy as np
import pytest
from echosweep_client import AsyncClient, Client, InputError

pytestmark = pytest.mark.filterwarnings("ignore::echosweep_client.ServerWarning")


def test_every_method_has_an_async_counterpart():
    names = [name for name in vars(Client) if not name.startswith("_")]
    for name in ("__init__", *names):
        actual, expected = getattr(AsyncClient, name), getattr(Client, name)
        assert inspect.signature(actual).parameters == inspect.signature(expected).parameters
        is_async = inspect.iscoroutinefunction(actual) or inspect.isasyncgenfunction(actual)
        assert is_async == (name in names)


def test_concurrent_calls_match_synchronous_client(server, client, points):
    async def segment_concurrently():
        async with AsyncClient(server.url, "ann-key") as async_client:
            with pytest.raises(InputError, match="votes"):
                await async_client.segment(points, votes=99)
            return await asyncio.gather(*(async_client.segment(points[i:]) for i in range(2)))

    for index, result in enumerate(asyncio.run(segment_concurrently())):
        np.testing.assert_array_equal(result.labels, client.segment(points[index:]).labels)


def test_cancelled_task_stops_retrying(proxy):
    proxy.faults, proxy.retry_after_s = [503], 200

    async def cancel_during_backoff():
        async with AsyncClient(proxy.url, "ann-key") as async_client:
            task = asyncio.create_task(async_client.models())
            while not proxy.request_count:
                await asyncio.sleep(0.01)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(async_client._executor.shutdown)

    asyncio.run(cancel_during_backoff())
    assert proxy.request_count == 1


def test_jobs_are_submitted_listed_and_deleted(server, capture):
    async def run_job():
        async with AsyncClient(server.url, "ann-key") as async_client:
            job = await async_client.submit(capture, steps=200_000, progress=False)
            assert job.id in [item.id async for item in async_client.jobs()]
            assert (await async_client.cancel(job)).status == "cancelled"
            await async_client.delete(job)
            assert job.id not in [item.id async for item in async_client.jobs()]

    asyncio.run(run_job())
