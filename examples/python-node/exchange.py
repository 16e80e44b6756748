"""Carries one request to a plain-HTTP origin on loopback, over a connection of its own."""

import asyncio
import socket
from collections.abc import Callable
from ipaddress import ip_address
from itertools import count
from typing import Any
from urllib.parse import urlsplit

import h11

WINDOW = 64 * 1024


def address(origin: Any) -> tuple[str, int]:
    """Where to dial. Raises ValueError, with the trouble, for an origin that this node does not serve."""
    url = urlsplit(origin.url)
    if origin.error:
        raise ValueError(origin.error)
    if url.scheme != "http":
        raise ValueError("this node serves only http:// origins")
    if origin.sealed_token or origin.discover_models or origin.HasField("health"):
        raise ValueError("this node has no tokens, model discovery or health checks")
    host = "127.0.0.1" if url.hostname == "localhost" else url.hostname or ""
    try:
        if ip_address(host).is_loopback:
            return host, url.port or 80
    except ValueError:
        pass
    raise ValueError("this node dials only loopback")


def fields(headers: Any) -> list[dict[str, Any]]:
    return [{"name": name.decode(), "value": value} for name, value in headers]


class Exchange:
    def __init__(self, head: Any, emit: Callable[..., None]) -> None:
        self.head, self.emit = head, emit
        self.sequence = count()
        self.body: asyncio.Queue[Any] = asyncio.Queue()  # The credit that we give bounds it.
        self.credit, self.credited = WINDOW, asyncio.Event()
        self.http = h11.Connection(h11.CLIENT)
        self.loop = asyncio.get_running_loop()

    def send(self, **kind: Any) -> None:
        self.emit(sequence=next(self.sequence), **kind)

    def receive(self, frame: Any) -> None:
        match frame.WhichOneof("kind"):
            case "data" | "end":
                self.body.put_nowait(frame)
            case "credit":
                self.credit += frame.credit
                self.credited.set()

    async def run(self, origin: Any) -> None:
        seen = False
        try:
            host, port = address(origin)
            request = self.http.send(self.request(origin))
            # Not asyncio's streams, which lose an early answer when a write fails.
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as self.socket:
                self.socket.setblocking(False)
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await asyncio.wait_for(self.loop.sock_connect(self.socket, (host, port)), 10)
                seen = True
                await self.loop.sock_sendall(self.socket, request)
                async with asyncio.TaskGroup() as group:
                    group.create_task(self.download())
                    whole = self.head.end or await group.create_task(self.upload())
                if not whole:
                    self.send(cancel="the origin takes no more of the body")
        except* (OSError, ValueError, h11.ProtocolError) as errors:
            reason = str(errors.exceptions[0]) or "the origin did not answer"
            if seen:
                self.send(cancel=reason)
            else:
                self.send(refusal={"reason": reason})

    def request(self, origin: Any) -> h11.Request:
        head, url = self.head, urlsplit(origin.url)
        headers = [(h.name, h.value) for h in head.headers if h.name != "host" or origin.preserve_host]
        if "host" not in dict(headers):
            headers.insert(0, ("host", url.netloc))
        if not head.end and "content-length" not in dict(headers):
            headers.append(("transfer-encoding", "chunked"))
        if head.wants_trailers:
            headers += [("te", "trailers"), ("connection", "te")]
        return h11.Request(method=head.method, target=url.path.rstrip("/") + head.target, headers=headers)

    async def upload(self) -> bool:
        try:
            while (frame := await self.body.get()).HasField("data"):
                await self.loop.sock_sendall(self.socket, self.http.send(h11.Data(frame.data)))
                self.emit(credit=len(frame.data))
            # HTTP/1.1 has room for trailers only after chunks.
            sized = any(header.name == "content-length" for header in self.head.headers)
            trailers = [] if sized else [(trailer.name, trailer.value) for trailer in frame.end.trailers]
            await self.loop.sock_sendall(self.socket, self.http.send(h11.EndOfMessage(headers=trailers)))
        except OSError:
            return False  # It may have answered before it closed.
        return True

    async def download(self) -> None:
        while True:
            match self.http.next_event():
                case h11.NEED_DATA:
                    self.http.receive_data(await self.loop.sock_recv(self.socket, WINDOW))
                case h11.Response(status_code=status, headers=headers):
                    self.send(response_head={"status": status, "headers": fields(headers)})
                case h11.Data(data=data):
                    while data:
                        while not self.credit:
                            self.credited.clear()
                            await self.credited.wait()
                        size = min(len(data), self.credit, WINDOW)
                        self.send(data=bytes(data[:size]))
                        self.credit, data = self.credit - size, data[size:]
                case h11.EndOfMessage(headers=trailers):
                    self.send(end={"trailers": fields(trailers)})
                    return
