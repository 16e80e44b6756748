"""Takes assignments over a session, and sees each attempt through, across breaks."""

import asyncio
import json
import logging
import os
import random
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import grpc

# isort: split
from membership import Machine, pb, runs, worker_rpc

log = logging.getLogger("worker")
Handler = Callable[["Attempt", Any], Coroutine[Any, Any, Any]]


def now() -> float:
    # A lease runs out during a suspend too, which asyncio's clock does not count on Linux.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Attempt:
    """A handler uses `number`, `env`, `secrets` and `write`."""

    def __init__(self, assignment: Any, news: asyncio.Event) -> None:
        self.assignment, self.news = assignment, news
        self.number: int = assignment.fence.attempt
        self.env: dict[str, str] = dict(assignment.env)
        self.secrets: dict[str, bytes] = {}
        self.started = False
        self.renew_at = self.lost_at = 0.0
        self.unsent: deque[tuple[int, memoryview]] = deque()
        self.offset = self.logged = 0
        self.tails: dict[int, bytes] = {}
        self.end: Any = None

    def write(self, data: bytes, stream: int = runs.STREAM_STDOUT) -> None:
        data = self.mask(self.tails.pop(stream, b"") + data)
        # Hold back what may be the first part of a secret, since the next write may bring the rest.
        sizes = (n for value in self.secrets.values() for n in range(1, len(value)) if data.endswith(value[:n]))
        cut = len(data) - max(sizes, default=0)
        self.tails[stream] = data[cut:]
        self.append_log(stream, data[:cut])

    def mask(self, data: bytes) -> bytes:
        for value in sorted(filter(None, self.secrets.values()), key=len, reverse=True):
            escaped = json.dumps(value.decode(errors="replace"), ensure_ascii=False)[1:-1].encode()
            data = data.replace(escaped, b"***").replace(value, b"***")
        return data

    def append_log(self, stream: int, data: bytes) -> None:
        room = self.assignment.log_limit - self.logged
        if self.end or not data or room < 0:
            return
        self.logged += len(data)
        if room:
            self.unsent.append((stream, memoryview(data[:room])))
        if len(data) > room:
            self.unsent.append((runs.STREAM_STDERR, memoryview(b"\nthe output is cut: it reached the log limit\n")))
        self.news.set()

    def finish(self, outcome: int, reason: str = "", result: bytes = b"") -> None:
        if self.end:
            return
        for stream, tail in self.tails.items():
            self.append_log(stream, tail)
        if result:
            self.unsent.append((runs.STREAM_RESULT, memoryview(result)))
        reason = self.mask(reason.encode(errors="replace"))[:800].decode(errors="ignore")
        self.end = pb.End(fence=self.assignment.fence, outcome=outcome, reason=reason)
        self.news.set()

    async def run(self, machine: Machine, handlers: dict[str, Handler]) -> None:
        try:
            self.secrets = machine.open_secrets(self.assignment)
            value = await handlers[self.assignment.handler.name](self, json.loads(self.assignment.handler.input))
            text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            result = self.mask(text.encode())
            json.loads(result)  # Masking breaks the JSON if a secret is outside a string.
            if len(result) > 1 << 20:
                raise ValueError("the result is larger than 1 MiB")
            self.finish(pb.End.OUTCOME_SUCCEEDED, result=b"" if value is None else result)
        except Exception as error:  # noqa: BLE001 - a handler may raise anything
            self.finish(pb.End.OUTCOME_FAILED, str(error) or type(error).__name__)

    async def supervise(self, machine: Machine, handlers: dict[str, Handler]) -> None:
        timeout_at = now() + (self.assignment.timeout_ms / 1000 or float("inf"))
        work = asyncio.create_task(self.run(machine, handlers))
        while not self.end:
            if now() >= self.lost_at:
                self.finish(pb.End.OUTCOME_LOST, "the lease could not be renewed")
            elif now() >= timeout_at:
                self.finish(pb.End.OUTCOME_TIMED_OUT, "the timeout passed")
            elif work.done():
                self.finish(pb.End.OUTCOME_FAILED, "the handler cancelled itself")
            else:
                await asyncio.wait([work], timeout=0.1)
        work.cancel()

    def next_report(self, message_limit: int) -> Any:
        fence, report = self.assignment.fence, pb.Report()
        if not self.started:
            report.starts.append(fence)
        elif now() >= self.renew_at:
            report.renewals.append(fence)
        if self.unsent:
            stream, data = self.unsent[0]
            report.output.add(fence=fence, offset=self.offset, stream=stream, data=bytes(data[: message_limit - 192]))
        elif self.end:
            report.ends.append(self.end)
        return report

    def stored(self, size: int) -> None:
        self.offset += size
        stream, data = self.unsent.popleft()
        if size < len(data):
            self.unsent.appendleft((stream, data[size:]))


class Worker:
    def __init__(self, machine: Machine, handlers: dict[str, Handler], slots: int = 4) -> None:
        self.machine, self.handlers, self.slots = machine, handlers, slots
        self.attempts: list[Attempt] = []
        self.tasks: set[asyncio.Task[None]] = set()  # asyncio holds tasks only weakly.
        self.news, self.broken = asyncio.Event(), asyncio.Event()
        self.closing = False

    async def serve(self, stop: asyncio.Event) -> None:
        sessions = asyncio.create_task(self.connect())
        renewals = asyncio.create_task(self.machine.keep_renewed(self.broken))
        stopped = asyncio.create_task(stop.wait())
        done, _ = await asyncio.wait([sessions, renewals, stopped], return_when=asyncio.FIRST_COMPLETED)
        self.closing = True
        for attempt in self.attempts:
            attempt.finish(pb.End.OUTCOME_LOST, "the worker is shutting down")
        deadline = now() + 5
        while self.attempts and now() < deadline:
            await asyncio.sleep(0.1)
        done.pop().result()

    async def connect(self) -> None:
        pause = 0.25
        while True:
            began = now()
            try:
                async with self.machine.dial(self.machine.membership.endpoints.worker_ingress) as channel:
                    await Session(self).run(worker_rpc.WorkerServiceStub(channel))
            except* (grpc.RpcError, OSError, ValueError, asyncio.InvalidStateError) as errors:
                error = errors.exceptions[0]
                log.warning("no session: %s", error.details() if isinstance(error, grpc.aio.AioRpcError) else error)
            # gRPC reports a bad certificate as it does a dead link, so any failure is a reason to renew.
            self.broken.set()
            pause = 0.25 if now() - began > 30 else min(pause * 2, 5)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    def settle(self, attempt: Attempt, report: Any, receipt: Any, sent: float) -> None:
        for chunk in report.output:
            attempt.stored(len(chunk.data))
        verdicts = [*receipt.starts, *receipt.renewals]
        if report.ends or any(verdict.kind == pb.Verdict.KIND_ENDED for verdict in verdicts):
            attempt.finish(pb.End.OUTCOME_LOST)  # Only to stop the work: this end is never sent.
            self.attempts.remove(attempt)
            return
        for verdict in verdicts:
            lease = attempt.assignment.lost_after_ms / 1000
            attempt.renew_at = min(attempt.renew_at, sent + min(lease / 4, 10))
            if verdict.kind == pb.Verdict.KIND_STOP:
                attempt.started = True
                attempt.finish(pb.End.OUTCOME_CANCELLED, verdict.reason)
            elif verdict.kind == pb.Verdict.KIND_ACCEPTED:
                attempt.lost_at = sent + lease
                if not attempt.started and not attempt.end:
                    task = asyncio.create_task(attempt.supervise(self.machine, self.handlers))
                    self.tasks.add(task)
                    task.add_done_callback(self.tasks.discard)
                attempt.started = True


class Session:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.received = 0
        self.challenges: dict[bytes, float] = {}
        self.seen: set[bytes] = set()
        self.receipts: asyncio.Queue[Any] = asyncio.Queue()

    async def run(self, ingress: Any) -> None:
        worker, credential = self.worker, self.worker.machine.credential
        await ingress.Enrol(pb.EnrolRequest(credential=credential), timeout=10)
        self.call = ingress.Session(metadata=[("authorization", f"Bearer {credential}")])
        while not (limit := (await asyncio.wait_for(self.read(), 30)).welcome.message_limit):
            pass
        # One item to a message always fits.
        for name in worker.handlers:
            await self.send(hello=pb.Hello(slots=worker.slots, handlers=[name], more=True))
        for attempt in worker.attempts:
            attempt.renew_at = 0
            await self.send(hello=pb.Hello(slots=worker.slots, held=[attempt.assignment.fence], more=True))
        await self.send(hello=pb.Hello(slots=worker.slots))
        log.info("connected as %s", worker.machine.membership.name)
        async with asyncio.TaskGroup() as group:
            group.create_task(self.listen())
            group.create_task(self.speak(limit))

    async def send(self, **message: Any) -> None:
        await self.call.write(pb.WorkerMessage(**message))

    async def read(self) -> Any:
        if (message := await self.call.read()) is grpc.aio.EOF:
            raise ConnectionError("the ingress closed the stream")
        return message

    async def listen(self) -> None:
        parts = bytearray()
        while True:
            message = await self.read()
            match message.WhichOneof("message"):
                case "offer":
                    parts += message.offer.part
                    if message.offer.signature:
                        self.take(self.worker.machine.verify(pb.Batch, bytes(parts), message.offer.signature))
                        parts.clear()
                case "receipt":
                    self.receipts.put_nowait(message.receipt)
                case "renew_now":
                    for attempt in self.worker.attempts:
                        attempt.renew_at = 0
            self.worker.news.set()

    def take(self, batch: Any) -> None:
        fresh = batch.challenge in self.challenges and now() - self.challenges[batch.challenge] <= 60
        if batch.machine_uid != self.worker.machine.membership.machine_uid or not fresh or batch.id in self.seen:
            raise ValueError("a batch is for another machine, stale or repeated")
        self.seen.add(batch.id)
        if not self.worker.closing:
            self.received += len(batch.assignments)
            self.worker.attempts += [Attempt(assignment, self.worker.news) for assignment in batch.assignments]

    async def speak(self, message_limit: int) -> None:
        worker, limit, demand_at = self.worker, 0, 0.0
        while True:
            worker.news.clear()
            wanted = limit if worker.closing else self.received + worker.slots - len(worker.attempts)
            if wanted > limit or now() >= demand_at:
                limit, demand_at, challenge = max(limit, wanted), now() + 20, os.urandom(16)
                self.challenges = {c: at for c, at in self.challenges.items() if now() - at <= 60} | {challenge: now()}
                await self.send(demand=pb.Demand(limit=limit, challenge=challenge))
            # One report at a time, and state moves only on its receipt: after a break it is simply made again.
            for attempt in list(worker.attempts):
                report, sent = attempt.next_report(message_limit), now()
                if report.starts or report.renewals:
                    attempt.renew_at = float("inf")  # So that a RenewNow that overtakes the receipt is kept.
                if report.ListFields():
                    await self.send(report=report)
                    worker.settle(attempt, report, await self.receipts.get(), sent)
                    worker.news.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.25):
                    await worker.news.wait()
