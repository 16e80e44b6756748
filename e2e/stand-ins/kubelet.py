"""Stands in for the part of a kubelet that kube-apiserver sends exec, attach and port-forward to.

    kubelet.py CERTIFICATE KEY PORT

There is no container. Each command, attachment and port answers with its input in capitals. The command
`exit N` then ends with that code. kube-apiserver speaks SPDY/3.1 to a kubelet, whatever its own client speaks.
"""

import asyncio
import json
import mmap
import shutil
import ssl
import struct
import sys
import zlib
from urllib.parse import parse_qs, urlsplit

CONTROL = 0x8003_0000
SYN_STREAM, SYN_REPLY, PING, GOAWAY = (CONTROL | kind for kind in (1, 2, 6, 7))
FIN = 1


def header_dictionary() -> bytes:
    """The 1,423 bytes that SPDY/3 compresses headers with. Every kubectl has them."""
    with (
        open(shutil.which("kubectl") or sys.exit("kubectl is missing"), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as program,
    ):
        start = program.find(b"\0\0\0\x07options\0\0\0\x04head")
        dictionary = program[start : start + 1423]
    if zlib.adler32(dictionary) != 0xE3C6A7C2:
        sys.exit("this kubectl does not have SPDY's dictionary")
    return dictionary


DICTIONARY = header_dictionary()


def parse_headers(block: bytes) -> dict[str, str]:
    """A block is a count, and then names and values in turn, each after its length."""
    texts, at = [], 4
    while at < len(block):
        end = at + 4 + int.from_bytes(block[at : at + 4], "big")
        texts.append(block[at + 4 : end].decode())
        at = end
    return dict(zip(texts[::2], texts[1::2], strict=True))


class Spdy:
    """The server's side of a connection. Kubernetes's SPDY has no flow control."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.inflater = zlib.decompressobj(zdict=DICTIONARY)
        self.deflater = zlib.compressobj(zdict=DICTIONARY)
        self.streams: dict[int, dict[str, str]] = {}

    def send(self, stream_or_kind: int, data: bytes, flags: int = 0) -> None:
        self.writer.write(struct.pack(">II", stream_or_kind, flags << 24 | len(data)) + data)

    def stream(self, kind: str, request: str | None = None) -> int:
        """Of a port-forward, each connection is a request with streams of its own."""
        wanted = (kind, request)
        return next(n for n, has in self.streams.items() if (has["streamtype"], has.get("requestid")) == wanted)

    async def receive(self) -> tuple[int, bytes, bool]:
        """The next data, its stream, and whether it is that stream's last. A new stream gives no bytes."""
        while True:
            await self.writer.drain()
            first, second = struct.unpack(">II", await self.reader.readexactly(8))
            data = await self.reader.readexactly(second & 0xFF_FFFF)
            if first < CONTROL:
                return first, data, bool(second >> 24 & FIN)
            if first == SYN_STREAM:
                stream = int.from_bytes(data[:4], "big")
                self.streams[stream] = parse_headers(self.inflater.decompress(data[10:]))
                no_headers = self.deflater.compress(bytes(4)) + self.deflater.flush(zlib.Z_SYNC_FLUSH)
                self.send(SYN_REPLY, data[:4] + no_headers)
                return stream, b"", False
            if first == PING:
                self.send(PING, data)
            if first == GOAWAY:
                raise EOFError


async def run(spdy: Spdy, command: list[str]) -> None:
    """An exec or an attach, with all three of stdin, stdout and stderr."""
    while len(spdy.streams) < 4:
        await spdy.receive()
    spdy.send(spdy.stream("stderr"), b"the stand-in has begun\n")
    while True:
        stream, data, is_last = await spdy.receive()
        if data:
            spdy.send(spdy.stream("stdout"), data.upper())
        if is_last and stream == spdy.stream("stdin"):
            break
    status: dict[str, object] = {"status": "Success"}
    if command[:1] == ["exit"]:
        causes = [{"reason": "ExitCode", "message": command[1]}]
        status = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
    for kind, last in [("stdout", b""), ("stderr", b""), ("error", json.dumps(status).encode())]:
        spdy.send(spdy.stream(kind), last, FIN)
    while True:
        await spdy.receive()


async def forward(spdy: Spdy) -> None:
    while True:
        stream, data, is_last = await spdy.receive()
        headers = spdy.streams[stream]
        if headers["streamtype"] == "data" and (data or is_last):
            spdy.send(stream, data.upper(), FIN if is_last else 0)
            if is_last:
                spdy.send(spdy.stream("error", headers["requestid"]), b"", FIN)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        target = urlsplit((await reader.readuntil(b"\r\n\r\n")).decode().split()[1])
        is_forward = target.path.startswith("/portForward/")
        protocol = "portforward.k8s.io" if is_forward else "v4.channel.k8s.io"
        writer.write(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
            + f"X-Stream-Protocol-Version: {protocol}\r\n\r\n".encode()
        )
        spdy = Spdy(reader, writer)
        await (forward(spdy) if is_forward else run(spdy, parse_qs(target.query).get("command", [])))
    except (EOFError, OSError):
        pass
    finally:
        writer.close()


async def main(certificate: str, key: str, port: str) -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = await asyncio.start_server(serve, "127.0.0.1", int(port), ssl=tls)
    print("listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
