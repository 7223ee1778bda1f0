"""Admission control: queue slots that are counted in Redis across all API processes.

A slot is a lease, so the slots of a crashed process expire. A failed renewal tells a process that
Redis has also lost the corresponding request.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from workers.broker.queue import Queue
from workers.errors import QueueFullError, UnavailableError

# All processes share Redis's clock. The in-process queue lacks TIME and gets the time in ARGV[1].
_CLOCK_PRELUDE = """
local now, lease = tonumber(ARGV[1]) or tonumber(redis.call('TIME')[1]), tonumber(ARGV[2])
"""
# A member of the sorted set is "id tenant bytes", and its score is its expiry time. The script
# returns a status and the count and size of the other slots, in total and of this tenant.
_ACQUIRE_SCRIPT = f"""{_CLOCK_PRELUDE}
local member, old_member, tenant, size = ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6])
local max_slots, max_tenant_slots = tonumber(ARGV[7]), tonumber(ARGV[8])
local max_bytes = tonumber(ARGV[9])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', tostring(now))
redis.call('ZREM', KEYS[1], old_member)
local slots, bytes, tenant_slots, tenant_bytes = 0, 0, 0, 0
for _, entry in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
    local entry_tenant, entry_size = string.match(entry, ' (%S+) (%d+)')
    slots, bytes = slots + 1, bytes + tonumber(entry_size)
    if entry_tenant == tenant then
        tenant_slots, tenant_bytes = tenant_slots + 1, tenant_bytes + tonumber(entry_size)
    end
end
local max_tenant_bytes = max_bytes * (max_tenant_slots / max_slots)
if tenant_slots >= max_tenant_slots
    or (tenant_slots > 0 and size > 0 and tenant_bytes + size > max_tenant_bytes) then
    return {{'tenant_quota', slots, tenant_slots, bytes, tenant_bytes}}
end
if slots >= max_slots or (slots > 0 and size > 0 and bytes + size > max_bytes) then
    return {{'full', slots, tenant_slots, bytes, tenant_bytes}}
end
redis.call('ZADD', KEYS[1], tostring(now + lease), member)
redis.call('EXPIRE', KEYS[1], lease)
return {{'acquired', slots, tenant_slots, bytes, tenant_bytes}}
"""
# Extends the lease of each member in ARGV[3:], and returns those that no longer exist.
_RENEW_SCRIPT = f"""{_CLOCK_PRELUDE}
local lost_members = {{}}
for i = 3, #ARGV do
    if redis.call('ZSCORE', KEYS[1], ARGV[i]) then
        redis.call('ZADD', KEYS[1], tostring(now + lease), ARGV[i])
    else
        lost_members[#lost_members + 1] = ARGV[i]
    end
end
redis.call('EXPIRE', KEYS[1], ARGV[2])
return lost_members
"""


@dataclass(frozen=True)
class AdmissionLimits:
    max_slots: int
    max_tenant_slots: int
    max_bytes: int = 2**62  # a tenant may use the same fraction of these as of the slots
    retry_after_s: int = 1


_UNLIMITED = AdmissionLimits(2**30, 2**30)


@dataclass(eq=False)
class Slot:
    tenant: str
    size_bytes: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    lease_lost: asyncio.Future[None] = field(default_factory=asyncio.Future)
    other_slot_count: int = 0  # at the last acquisition or resize
    other_tenant_slot_count: int = 0  # those of them that belong to `tenant`
    other_bytes: int = 0
    other_tenant_bytes: int = 0

    @property
    def member(self) -> str:
        return f"{self.id} {self.tenant} {self.size_bytes}"


class AdmissionController:
    def __init__(self, queue: Queue, limits: AdmissionLimits, lease_s: int) -> None:
        self.queue, self.limits, self.lease_s = queue, limits, lease_s
        self._key = queue.make_key("slots")
        self._active_slots: dict[str, Slot] = {}

    @asynccontextmanager
    async def acquire_slot(self, tenant: str, size_bytes: int = 0) -> AsyncIterator[Slot]:
        """Hold a slot of `size_bytes` for `tenant`, or raise `QueueFullError`."""
        slot = Slot(tenant)
        await self.resize_slot(slot, size_bytes)
        try:
            yield slot
        finally:
            self._active_slots.pop(slot.member, None)
            with suppress(UnavailableError):
                async with self.queue.borrow_client(timeout_s=2) as redis:
                    await redis.zrem(self._key, slot.member)

    async def resize_slot(self, slot: Slot, size_bytes: int, force: bool = False) -> None:
        """Change a slot's size. `force` records the size without applying the limits."""
        old_member, slot.size_bytes = slot.member, size_bytes
        self._active_slots.pop(old_member, None)
        limits = _UNLIMITED if force else self.limits
        arguments = (
            *self._get_clock_arguments(),
            *(slot.member, old_member, slot.tenant, size_bytes),
            *(limits.max_slots, limits.max_tenant_slots, limits.max_bytes),
        )
        async with self.queue.borrow_client() as redis:
            status, *usage = await redis.eval(_ACQUIRE_SCRIPT, 1, self._key, *map(str, arguments))
        slot.other_slot_count, slot.other_tenant_slot_count = usage[:2]
        slot.other_bytes, slot.other_tenant_bytes = usage[2:]
        if status != b"acquired":
            raise self.build_rejection(is_tenant_quota=status == b"tenant_quota")
        self._active_slots[slot.member] = slot

    def build_rejection(self, is_tenant_quota: bool) -> QueueFullError:
        limits = self.limits
        cause = f"the {self.queue.name} queue is full"
        if is_tenant_quota and limits.max_tenant_slots < limits.max_slots:
            cause = f"the tenant has reached its quota of the {self.queue.name} queue"
        return QueueFullError(f"{cause}: retry in {limits.retry_after_s} s", limits.retry_after_s)

    async def renew_leases(self) -> None:
        """Renew the active slots once per second, until cancelled."""
        while True:
            await asyncio.sleep(1)
            if not (members := list(self._active_slots)):
                continue
            try:
                async with self.queue.borrow_client() as redis:
                    reply = await redis.eval(
                        _RENEW_SCRIPT, 1, self._key, *self._get_clock_arguments(), *members
                    )
                lost_members = [member.decode() for member in reply]
            except UnavailableError:
                lost_members = members
            for member in lost_members:
                if (slot := self._active_slots.pop(member, None)) and not slot.lease_lost.done():
                    slot.lease_lost.set_result(None)

    def _get_clock_arguments(self) -> tuple[str, str]:
        current_time = str(int(time.time())) if self.queue.is_in_process else "none"
        return current_time, str(self.lease_s)
