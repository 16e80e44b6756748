"""The Python half of `run`: `check.py DEV_JSON ORIGIN`."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import anthropic
import openai

MODEL = "smol"
QUESTION = "What is the capital of France?"


def outrigger(*args):
    return subprocess.check_output([os.environ["OUTRIGGER"], *args], text=True).strip()


def check(dev, origin):
    gateway = json.loads(Path(dev).read_text())["gateway"]
    total = {"model": MODEL, "requests": 0, "inputTokens": 0, "outputTokens": 0}

    def caller(name, *limits):
        key = outrigger("token", "create", "--role", "caller", "--name", name, *limits)
        return openai.OpenAI(base_url=f"{gateway}/v1", api_key=key, max_retries=0, timeout=120)

    def counts():
        items = json.loads(outrigger("usage", "--by", "model", "-o", "json"))["items"]
        return [{key: item[key] for key in total} for item in items]

    def counted(what, text, usage=None):
        """After one request, `usage` must equal the server's counters, and the caller's figures their growth."""
        assert "Paris" in text, (what, text)
        with urllib.request.urlopen(f"{origin}/metrics") as reply:
            metrics = dict(line.split() for line in reply.read().decode().splitlines() if not line.startswith("#"))
        read, written = (int(metrics[f"llamacpp:{name}_total"]) for name in ("prompt_tokens", "tokens_predicted"))
        used = (read - total["inputTokens"], written - total["outputTokens"])
        assert min(used) > 0 and usage in (None, used), (what, usage, used)
        total.update(requests=total["requests"] + 1, inputTokens=read, outputTokens=written)
        deadline = time.monotonic() + 15
        while (items := counts()) != [total]:
            assert time.monotonic() < deadline, f"{what}: usage has {items}, and the server {total}"
            time.sleep(0.3)
        print(f"ok: {what}: {used[0]} tokens in, {used[1]} out")

    def chat(client, **more):
        request = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 16}
        return client.chat.completions.create(temperature=0, **request | more)

    def joined(chunks):
        pieces = [choice.delta.content for chunk in chunks for choice in chunk.choices if choice.delta.content]
        assert len(pieces) > 1, chunks
        return "".join(pieces)

    def refused(error, client, **more):
        try:
            chat(client, **more)
        except error as refusal:
            assert refusal.body["message"], refusal
            print(f"ok: {error.__name__}: {refusal.body['message']}")
            return refusal
        raise AssertionError(f"no {error.__name__}")

    client = caller("app", "--model", MODEL)
    assert (models := [model.id for model in client.models.list()]) == [MODEL], models
    assert client.models.retrieve(MODEL).id == MODEL
    print("ok: models are listed and retrieved")

    chunks = list(chat(client, stream=True))
    assert all(chunk.choices and not chunk.usage for chunk in chunks), chunks
    counted("a streamed chat", joined(chunks))

    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    counted("a streamed chat with usage", joined(chunks), (last.usage.prompt_tokens, last.usage.completion_tokens))

    reply = chat(client)
    counted("a chat", reply.choices[0].message.content, (reply.usage.prompt_tokens, reply.usage.completion_tokens))

    request = {"model": MODEL, "prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
    reply = client.completions.create(**request)
    counted("a completion", reply.choices[0].text, (reply.usage.prompt_tokens, reply.usage.completion_tokens))
    chunks = client.completions.create(**request, stream=True)
    counted("a streamed completion", "".join(chunk.choices[0].text for chunk in chunks))

    request = {"model": MODEL, "input": QUESTION, "max_output_tokens": 16, "temperature": 0}
    reply = client.responses.create(**request)
    counted("a response", reply.output_text, (reply.usage.input_tokens, reply.usage.output_tokens))
    *events, last = client.responses.create(**request, stream=True)
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    counted("a streamed response", text, (last.response.usage.input_tokens, last.response.usage.output_tokens))

    claude = anthropic.Anthropic(base_url=gateway, api_key=client.api_key, max_retries=0, timeout=120)
    request = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}]}
    greedy = {"max_tokens": 16, "extra_body": {"temperature": 0}}
    reply = claude.messages.create(**request, **greedy)
    counted("a message", reply.content[0].text, (reply.usage.input_tokens, reply.usage.output_tokens))
    with claude.messages.stream(**request, **greedy) as stream:
        reply = stream.get_final_message()
    counted("a streamed message", reply.content[0].text, (reply.usage.input_tokens, reply.usage.output_tokens))
    assert claude.messages.count_tokens(**request).input_tokens == reply.usage.input_tokens
    assert client.post("/tokenize", body={"model": MODEL, "content": QUESTION}, cast_to=object)["tokens"]
    total["requests"] += 2

    refused(openai.AuthenticationError, client.with_options(api_key="wrong"))
    refused(openai.NotFoundError, client, model="unknown")
    limited = caller("limited", "--rate", "1/h")
    reply = chat(limited)
    assert int(refused(openai.RateLimitError, limited).response.headers["Retry-After"]) > 0
    time.sleep(2)  # Longer than `usage` lags, so that it would show the refusals if they were counted.
    counted("a chat within a rate, and no refusal", reply.choices[0].message.content)
    print(f"ok: usage and the server agree on {total}")


if __name__ == "__main__":
    check(*sys.argv[1:])
