"""Resumable uploads, stored as consecutive parts so that any API process can continue one.

    data/TENANT/ID/upload.json     the `UploadRecord`
    data/TENANT/ID/parts/OFFSET    create-only, so concurrent writers cannot overlap

No job has this id, so the objects expire like any other upload that did not become a job.
"""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Self

from workers.errors import NotFoundError, OffsetConflictError
from workers.jobs.records import VersionedRecord
from workers.jobs.repository import JOB_ID_PATTERN, JobKey
from workers.storage.object_store import ObjectStore

_RECORD_NAME = "upload.json"
_PART_BYTES = 8 * 2**20
_NOT_FOUND = "no upload has this id for this tenant: it may have been used, deleted or have expired"


class UploadRecord(VersionedRecord):
    length: int


async def count_open_uploads(store: ObjectStore, tenant: str) -> int:
    return sum(key.endswith(_RECORD_NAME) for key in await store.list_objects(f"data/{tenant}"))


@dataclass
class ResumableUpload:
    store: ObjectStore
    key: JobKey
    content_length: int
    offset: int = 0  # the number of stored bytes

    @classmethod
    async def create_upload(cls, store: ObjectStore, tenant: str, content_length: int) -> Self:
        key, record = JobKey.generate_for_tenant(tenant), UploadRecord(length=content_length)
        await store.write_object(f"{key.data_prefix}/{_RECORD_NAME}", record.to_bytes())
        return cls(store, key, content_length)

    @classmethod
    async def load_upload(cls, store: ObjectStore, tenant: str, upload_id: str) -> Self:
        key, data = JobKey(tenant, upload_id), None
        if re.fullmatch(JOB_ID_PATTERN, upload_id):
            data = await store.read_object(f"{key.data_prefix}/{_RECORD_NAME}")
        if data is None:
            raise NotFoundError(_NOT_FOUND)
        upload = cls(store, key, UploadRecord.from_bytes(data).length)
        # Following the offsets ignores any part after a gap in a concurrent listing.
        part_sizes = await store.list_sizes(f"{key.data_prefix}/parts")
        while part_bytes := part_sizes.get(upload._get_part_key(upload.offset)):
            upload.offset += part_bytes
        return upload

    async def append_chunks(self, chunks: AsyncIterator[bytes]) -> None:
        """Store `chunks` at `offset`. If they end in an error, the bytes before it are kept."""
        buffer = bytearray()

        async def flush_buffer() -> None:
            part = bytes(buffer)
            buffer.clear()
            if part and not await self.store.create_object(self._get_part_key(self.offset), part):
                raise OffsetConflictError(
                    f"another request wrote offset {self.offset}: read the offset with HEAD"
                )
            self.offset += len(part)

        try:
            async for chunk in chunks:
                buffer += chunk
                if len(buffer) >= _PART_BYTES:
                    await flush_buffer()
        finally:
            await flush_buffer()

    async def iterate_chunks(self) -> AsyncIterator[bytes]:
        """Yield the content of a complete upload."""
        offset = 0
        while offset < self.content_length:
            if not (part := await self.store.read_object(self._get_part_key(offset))):
                raise NotFoundError(_NOT_FOUND)
            offset += len(part)
            yield part

    async def delete_upload(self) -> None:
        keys = await self.store.list_objects(self.key.data_prefix)
        await self.store.delete_objects([f"{self.key.data_prefix}/{_RECORD_NAME}", *keys])

    def _get_part_key(self, offset: int) -> str:
        return f"{self.key.data_prefix}/parts/{offset:015}"
