"""Calls the gateway until SIGTERM, and never sends a request again. Call: python caller.py PORT CA_FILE TOKEN TARGET.

TARGET is an HTTP provider, or `model` for streamed completions. For each request it prints the step of the upgrade in
which that ended, from the file `step`, and then `ok` or what went wrong.
"""

import json
import signal
import ssl
import sys
import threading
from contextlib import closing
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from itertools import count
from pathlib import Path

from origin import WORDS


def body(response: HTTPResponse) -> str:
    text = response.read().decode()
    if response.status != 200:
        raise ValueError(f"{response.status} {text}")
    return text


def fetch(connection: HTTPSConnection, headers: dict[str, str], provider: str, number: int) -> None:
    connection.request("GET", f"/p/{provider}/{number}", headers=headers)
    if (text := body(connection.getresponse())) != f"/{number}":
        raise ValueError(f"a wrong body: {text}")


def complete(connection: HTTPSConnection, headers: dict[str, str]) -> None:
    request = json.dumps({"model": "small", "stream": True, "messages": [{"role": "user", "content": "count"}]})
    connection.request("POST", "/v1/chat/completions", request, headers | {"Content-Type": "application/json"})
    *events, last = (event.removeprefix("data: ") for event in body(connection.getresponse()).strip().split("\n\n"))
    if last != "[DONE]" or [json.loads(event)["choices"][0]["delta"]["content"] for event in events] != WORDS:
        raise ValueError(f"a stream is not whole: after {len(events)} events it ends with {last}")


def main(port: str, ca_file: str, token: str, target: str) -> None:
    tls, headers = ssl.create_default_context(cafile=ca_file), {"Authorization": f"Bearer {token}"}
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    for number in count():
        outcome = "ok"
        try:
            with closing(HTTPSConnection("127.0.0.1", int(port), timeout=15, context=tls)) as connection:
                if target == "model":
                    complete(connection, headers)
                else:
                    fetch(connection, headers, target, number)
        except (OSError, HTTPException, ValueError, LookupError) as error:
            outcome = repr(error)
        print(Path("step").read_text().strip(), outcome, flush=True)
        if stop.wait(0.05):
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
