"""An Outrigger worker. Call: python main.py DIR NAME, the first time with a join token in OUTRIGGER_JOIN."""

import asyncio
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

import grpc

# isort: split
from membership import Machine
from session import Attempt, Worker

# Handlers share one event loop with the renewals, and are stopped by cancellation. So they must not block.


async def echo(attempt: Attempt, value: Any) -> Any:
    attempt.write(f"hello from attempt {attempt.number}\n".encode())
    return value


async def secret(attempt: Attempt, _: Any) -> int:
    attempt.write(attempt.secrets["WORD"])
    return len(attempt.secrets["WORD"])


async def fail(attempt: Attempt, _: Any) -> None:
    raise RuntimeError("on purpose")


async def wait(attempt: Attempt, path: str) -> None:
    attempt.write(b"up\n")
    while not Path(path).exists():
        await asyncio.sleep(0.1)
    attempt.write(b"down\n")


async def main(folder: str, name: str) -> None:
    machine = Machine(Path(folder))
    if machine.membership is None:
        await machine.join(name, os.environ.get("OUTRIGGER_JOIN") or sys.exit("set OUTRIGGER_JOIN to a join token"))
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await Worker(machine, {"echo": echo, "secret": secret, "fail": fail, "wait": wait}).serve(stop)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        asyncio.run(main(sys.argv[1], sys.argv[2]))
    except PermissionError as error:
        sys.exit(str(error))
    except grpc.aio.AioRpcError as error:
        sys.exit(f"cannot join: {error.details()}")
