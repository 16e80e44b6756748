"""An Outrigger node. Call: python main.py DIR NAME, the first time with a join token in OUTRIGGER_JOIN."""

import asyncio
import logging
import os
import random
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc

sys.path.append(str(Path(__file__).resolve().parents[1] / "python-worker"))
from exchange import Exchange, address
from membership import Machine

pb, node_rpc = grpc.protos_and_services("outrigger/v1/node.proto")
log = logging.getLogger("node")


class Stream:
    """A call that any task may send on without waiting. gRPC itself allows one write at a time."""

    def __init__(self, call: Any, kind: Any) -> None:
        self.call, self.kind = call, kind
        self.unsent: asyncio.Queue[Any] = asyncio.Queue()

    def send(self, **fields: Any) -> None:
        self.unsent.put_nowait(self.kind(**fields))

    async def write(self) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # The reader learns why.
            while True:
                await self.call.write(await self.unsent.get())

    async def read(self, wait: float | None = None) -> Any:
        async with asyncio.timeout(wait):
            if (message := await self.call.read()) is grpc.aio.EOF:
                raise ConnectionError("the edge closed the stream")
        return message


class Node:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.config = machine, pb.NodeConfig()

    async def connect(self, broken: asyncio.Event) -> None:
        pause = 0.25
        while True:
            began = time.monotonic()
            try:
                # When one task of the group fails, the others end: both streams, and all their requests.
                channel = self.machine.dial(self.machine.membership.endpoints.node_edge)
                async with channel, asyncio.TaskGroup() as self.group:
                    await self.session(node_rpc.NodeServiceStub(channel))
            except* (grpc.RpcError, OSError, ValueError) as errors:
                error = errors.exceptions[0]
                log.warning("no session: %r", error.details() if isinstance(error, grpc.aio.AioRpcError) else error)
            broken.set()
            pause = 0.25 if time.monotonic() - began > 30 else min(pause * 2, 5)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def session(self, edge: Any) -> None:
        session = Stream(edge.Session(), pb.NodeMessage)
        self.group.create_task(session.write())
        session.send(register={"generation": time.time_ns() // 1000})
        registered = (await session.read(30)).registered
        if registered.HasField("config"):
            self.apply(registered.config)
        heart = self.group.create_task(self.beat(session, registered))
        self.group.create_task(self.carry(edge, session, registered))
        while True:
            message = await session.read((self.config.heartbeat_wait_ms or registered.heartbeat_wait_ms) / 1000)
            match message.WhichOneof("message"):
                case "command":
                    error = "" if message.command.HasField("ping") else "this node does not know that command"
                    session.send(command_result={"request_id": message.command.request_id, "error": error})
                case "config":
                    self.apply(message.config.config)
                    heart.cancel()  # The interval may be shorter now.
                    heart = self.group.create_task(self.beat(session, registered))
                    session.send(ready=self.ready())
                    session.send(config_result={"request_id": message.config.request_id})

    async def beat(self, session: Stream, registered: Any) -> None:
        while True:
            session.send(heartbeat={})
            await asyncio.sleep((self.config.heartbeat_ms or registered.heartbeat_ms) / 1000)

    def apply(self, signed: Any) -> None:
        config = self.machine.verify(pb.NodeConfig, signed.payload, signed.signature)
        if config.machine_uid != self.machine.membership.machine_uid:
            raise ValueError("a config is for another machine")
        if config.issued_at >= self.config.issued_at:
            self.config = config

    def ready(self) -> Any:
        ready = pb.Ready()
        for origin in self.config.origins:
            state = ready.providers.add(provider=origin.provider)
            try:
                address(origin)
            except ValueError as trouble:
                state.trouble = str(trouble)
        return ready

    async def carry(self, edge: Any, session: Stream, registered: Any) -> None:
        tunnel = Stream(edge.Tunnel(), pb.Frame)
        self.group.create_task(tunnel.write())
        tunnel.send(attach={"session": registered.session})
        await tunnel.read(30)
        session.send(ready=self.ready())
        log.info("connected as %s", self.machine.membership.name)
        flying: dict[int, tuple[Exchange, asyncio.Task[None]]] = {}
        while True:
            frame = await tunnel.read()
            if frame.HasField("request_head"):
                head, emit = frame.request_head, partial(tunnel.send, request=frame.request)
                origin = next((origin for origin in self.config.origins if origin.provider == head.provider), None)
                if head.upgrade:
                    emit(refusal={"reason": "this node carries no WebSockets or TCP"})
                elif origin is None:
                    emit(refusal={"reason": "this node has no such provider"})
                elif 0 < origin.capacity <= sum(other.head.provider == head.provider for other, _ in flying.values()):
                    emit(refusal={"reason": "the origin is at its capacity", "busy": True})
                else:
                    exchange = Exchange(head, emit)
                    task = self.group.create_task(exchange.run(origin))
                    task.add_done_callback(partial(flying.pop, frame.request))
                    flying[frame.request] = exchange, task
            elif frame.request in flying:
                exchange, task = flying[frame.request]
                if frame.HasField("cancel"):
                    task.cancel()
                else:
                    exchange.receive(frame)


async def main(folder: str, name: str) -> None:
    machine, broken = Machine(Path(folder)), asyncio.Event()
    if machine.membership is None:
        await machine.join(name, os.environ.get("OUTRIGGER_JOIN") or sys.exit("set OUTRIGGER_JOIN to a join token"))
    await asyncio.gather(machine.keep_renewed(broken), Node(machine).connect(broken))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(main(sys.argv[1], sys.argv[2]))
    except PermissionError as error:
        sys.exit(str(error))
    except grpc.aio.AioRpcError as error:
        sys.exit(f"cannot join: {error.details()}")
