"""Times Nomad or Temporal from submit to start, for the benchmark `start`, or Temporal for `workflows`.

It is run in a network namespace of its own, as `start_peers.py nomad|temporal DIR`. For each line `RUNS RATE`
on stdin it submits so many runs at that rate, and prints their latencies in ms as a line of JSON. As
`temporal-chain`, a line is `RUNS STEPS`, and it prints the ms from each activity of those runs to the next.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Awaitable, Callable
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

# Without these, Nomad calls cloud metadata addresses, Consul and its maker.
NOMAD_CONFIG = """
disable_update_check = true
log_level = "warn"
consul {
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}
client {
  cpu_total_compute = 100000
  options = { "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault" }
}
"""

# Submits a run, and gives what then waits for its end and says when it started.
Submit = Callable[[], Awaitable[Callable[[], Awaitable[float]]]]


async def until(found: Callable[[], Any]) -> Any:
    async with asyncio.timeout(60):
        while True:
            try:
                if result := found():
                    return result
            except OSError:
                pass
            await asyncio.sleep(0.1)


async def serve(submit: Submit) -> None:
    while order := await asyncio.to_thread(sys.stdin.readline):
        runs, rate = map(int, order.split())
        first, submitted = time.time(), []
        for index in range(1, runs + 1):
            due = first + index / rate
            if due > time.time():
                await asyncio.sleep(due - time.time())
                due = time.time()
            submitted.append((due, await submit()))
        await asyncio.sleep(1 / rate)
        print(json.dumps([(await started() - due) * 1000 for due, started in submitted]), flush=True)


def call_nomad(path: str, body: object = None) -> Any:
    request = urllib.request.Request(f"http://127.0.0.1:4646/v1/{path}", json.dumps(body).encode() if body else None)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


async def nomad(home: Path) -> None:
    await until(lambda: any(node["Status"] == "ready" for node in call_nomad("nodes")))

    async def submit() -> Callable[[], Awaitable[float]]:
        name = uuid.uuid4().hex
        task = {
            "Name": "touch",
            "Driver": "raw_exec",
            # The time of its file is when the command ran.
            "Config": {"command": "/bin/touch", "args": [str(home / name)]},
            "LogConfig": {"Disabled": True},
            "Resources": {"CPU": 1, "MemoryMB": 16},
        }
        call_nomad("jobs", {"Job": {"ID": name, "Type": "batch", "TaskGroups": [{"Name": "one", "Tasks": [task]}]}})

        async def started() -> float:
            await until(lambda: call_nomad(f"job/{name}")["Status"] == "dead")
            return (home / name).stat().st_mtime

        return started

    await serve(submit)


@activity.defn
async def begin() -> float:
    return time.time()


@workflow.defn
class OneActivity:
    @workflow.run
    async def run(self) -> float:
        return await workflow.execute_activity(begin, start_to_close_timeout=timedelta(seconds=10))


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, steps: int) -> list[float]:
        limit = timedelta(seconds=10)
        return [await workflow.execute_activity(begin, start_to_close_timeout=limit) for _ in range(steps)]


async def serve_chains(client: Client) -> None:
    while order := await asyncio.to_thread(sys.stdin.readline):
        runs, steps = map(int, order.split())
        gaps: list[float] = []
        for _ in range(runs):
            # The activity does nothing, so its one time is both its start and its end.
            times = await client.execute_workflow(Chain.run, steps, id=uuid.uuid4().hex, task_queue="bench")
            gaps.extend((later - earlier) * 1000 for earlier, later in pairwise(times))
        print(json.dumps(gaps), flush=True)


async def temporal(is_chain: bool) -> None:
    (await until(lambda: socket.create_connection(("127.0.0.1", 7233)))).close()
    client = await Client.connect("127.0.0.1:7233")

    async def submit() -> Callable[[], Awaitable[float]]:
        return (await client.start_workflow(OneActivity.run, id=uuid.uuid4().hex, task_queue="bench")).result

    runner = UnsandboxedWorkflowRunner()
    workflows: list[type] = [OneActivity, Chain]
    async with Worker(client, task_queue="bench", workflows=workflows, activities=[begin], workflow_runner=runner):
        await (serve_chains(client) if is_chain else serve(submit))


def main(name: str, home: Path) -> None:
    if [interface for _, interface in socket.if_nameindex() if interface.startswith(("en", "eth", "wl"))]:
        sys.exit("error: this needs a network namespace of its own")
    home.mkdir()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (home / "nomad.hcl").write_text(NOMAD_CONFIG)
    command = {
        "nomad": "nomad agent -dev -bind 127.0.0.1 -config nomad.hcl",
        "temporal": "temporal server start-dev --headless --ip 127.0.0.1 -f temporal.db"
        " --sqlite-pragma journal_mode=wal --sqlite-pragma synchronous=full",
    }[name.removesuffix("-chain")]
    if name == "temporal-chain":
        # By default it reads its queue 20 times a second, and a chain would measure only that limit.
        command += " --dynamic-config-value history.transferProcessorMaxPollRPS=10000"
        command += " --dynamic-config-value system.enableActivityEagerExecution=true"
    settings = {"PATH": os.environ["PATH"], "HOME": str(home), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(
            command.split(), cwd=home, env=settings, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as server,
    ):
        try:
            asyncio.run(nomad(home) if name == "nomad" else temporal(is_chain=name == "temporal-chain"))
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
