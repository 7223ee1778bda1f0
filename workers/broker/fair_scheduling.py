"""Round-robin scheduling between tenants, on top of a first-in, first-out Redis queue.

Each queued message is a ticket, and a Redis hash assigns one request to each ticket. A worker that
receives a ticket swaps its request for the one that is due. The queue therefore keeps one message
per request, so its depth, redelivery and cancellation all still apply.

Requests are ordered by start-time fair queueing: a request's round is the current round, or the
one after its tenant's last request if that is later. Ties go to the earlier arrival.
"""

import json
from typing import Any

from workers.broker.queue import Message, Queue
from workers.logs import request_id

# A hash value is "ROUND SEQUENCE IS_CLAIMED TENANT REQUEST_KEY MESSAGE". An entry with neither a
# ticket nor a payload belongs to a process that died, and is deleted.
_LOAD_ENTRIES = """
local ticket_prefix, payload_prefix, key = ARGV[1], ARGV[2], ARGV[3]
local entries, fields = {}, redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do
    local round, sequence, claimed, tenant, request_key, message =
        string.match(fields[i + 1], '^(%d+) (%d+) (%d) (%S+) (%S+) (.*)')
    local has_ticket = redis.call('EXISTS', ticket_prefix .. fields[i]) == 1
    local has_payload = redis.call('EXISTS', payload_prefix .. request_key) == 1
    if has_ticket or has_payload then
        entries[#entries + 1] = {
            ticket = fields[i], round = tonumber(round), sequence = tonumber(sequence),
            is_claimed = claimed == '1', is_ready = has_ticket and has_payload,
            tenant = tenant, request_key = request_key, message = message,
        }
    else
        redis.call('HDEL', KEYS[1], fields[i])
    end
end
local function assign_entry(ticket, entry, claimed)
    redis.call('HSET', KEYS[1], ticket, string.format('%d %d %d %s %s ', entry.round,
        entry.sequence, claimed, entry.tenant, entry.request_key) .. entry.message)
end
"""
_REGISTER_SCRIPT = f"""{_LOAD_ENTRIES}
local new = {{round = 0, sequence = 0, tenant = ARGV[4], request_key = key, message = ARGV[5]}}
local running_round, waiting_round
for _, entry in ipairs(entries) do
    new.sequence = math.max(new.sequence, entry.sequence + 1)
    if entry.tenant == new.tenant then new.round = math.max(new.round, entry.round + 1) end
    if entry.is_claimed then
        running_round = math.max(running_round or 0, entry.round)
    else
        waiting_round = math.min(waiting_round or entry.round, entry.round)
    end
end
new.round = math.max(new.round, running_round or waiting_round or 0)
assign_entry(key, new, 0)
"""
_CLAIM_SCRIPT = f"""{_LOAD_ENTRIES}
local assigned
for _, entry in ipairs(entries) do
    if entry.ticket == key then assigned = entry end
end
if not assigned then return false end
if assigned.is_claimed then return assigned.message end
local due = assigned
for _, entry in ipairs(entries) do
    local is_earlier = entry.round < due.round
        or (entry.round == due.round and entry.sequence < due.sequence)
    if entry.is_ready and not entry.is_claimed and is_earlier then due = entry end
end
assign_entry(due.ticket, assigned, 0)
assign_entry(key, due, 1)
return due.message
"""
_WITHDRAW_SCRIPT = f"""{_LOAD_ENTRIES}
for _, entry in ipairs(entries) do
    if entry.request_key == key then
        redis.call('HDEL', KEYS[1], entry.ticket)
        return entry.ticket
    end
end
return false
"""


class TicketScheduler:
    """Schedules messages that have a `key` and a `tenant`, and a payload in Redis."""

    def __init__(self, queue: Queue, payload_prefix: str) -> None:
        self._queue, self._payload_prefix = queue, payload_prefix
        self._hash_key = queue.make_key("assignments")

    async def submit_request(self, message: Message) -> None:
        """Register `message` and enqueue its ticket."""
        text = json.dumps({"request_id": request_id.get(), **message})
        await self._run_script(_REGISTER_SCRIPT, message["key"], message["tenant"], text)
        # The ticket is a complete message, so a worker of a release without scheduling serves it.
        await self._queue.put_message(message["key"], {**message, "is_ticket": True})

    async def claim_request(self, ticket: str) -> Message | None:
        """Return the request that is due, or None if the ticket's request was cancelled.

        A redelivered ticket returns the request that it claimed before.
        """
        text = await self._run_script(_CLAIM_SCRIPT, ticket)
        if text is None:
            return None
        message: Message = json.loads(text)
        request_id.set(message["request_id"])
        return message

    async def release_ticket(self, ticket: str) -> None:
        async with self._queue.borrow_client(timeout_s=2) as redis:
            await redis.hdel(self._hash_key, ticket)

    async def cancel_request(self, request_key: str) -> None:
        """Remove a waiting request, or cancel the handler that has claimed it."""
        if ticket := await self._run_script(_WITHDRAW_SCRIPT, request_key, timeout_s=2):
            await self._queue.cancel_message(ticket.decode())

    async def _run_script(self, script: str, *arguments: str, timeout_s: float = 10) -> Any:
        prefixes = self._queue.message_key_prefix, self._payload_prefix
        async with self._queue.borrow_client(timeout_s=timeout_s) as redis:
            return await redis.eval(script, 1, self._hash_key, *prefixes, *arguments)
