"""Uses each route of `origin.py` through GATEWAY with the makers' packages, and prints what `usage` must show."""

import hashlib
import json
import os

import anthropic
import openai

GATEWAY = os.environ["GATEWAY"]
FILE = bytes(range(256)) * 8192 + b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nother\r\n'
DIGEST = hashlib.sha256(FILE).hexdigest()
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5}
total = {"requests": 0, "input": 0, "output": 0}


def clients(token):
    return (
        openai.OpenAI(base_url=f"{GATEWAY}/v1", api_key=token, max_retries=0),
        anthropic.Anthropic(base_url=GATEWAY, api_key=token, max_retries=0),
    )


def count(read, written):
    total.update(requests=total["requests"] + 1, input=total["input"] + read, output=total["output"] + written)


def refusal(error, call, *args):
    try:
        call(*args)
    except error as refused:
        return refused
    raise AssertionError(f"no {error}")


def streamed_message(model):
    with claude.messages.stream(model=model, **CHAT) as stream:
        return stream.get_final_text()


def posted(path):
    return lambda model: gpt.post(path, body={"model": model, "prompt": "Hello"}, cast_to=object)["said"]


def first(stream):
    head, *_ = stream  # To its end, where its usage is.
    return head


gpt, claude = clients(os.environ["TOKEN"])
sound, picture = ("a.wav", FILE), ("a.png", FILE)
for path, file, call in [
    ("chat/completions", "", lambda m: gpt.chat.completions.create(model=m, **CHAT).said),
    (
        "chat/completions",
        "",
        lambda m: first(gpt.chat.completions.create(model=m, stream=True, **CHAT)).choices[0].text,
    ),
    ("completions", "", lambda m: gpt.completions.create(model=m, prompt="Hello").said),
    ("responses", "", lambda m: gpt.responses.create(model=m, input="Hello").said),
    ("responses", "", lambda m: first(gpt.responses.create(model=m, input="Hello", stream=True)).delta),
    ("responses/compact", "", lambda m: gpt.responses.compact(model=m, input="Hello").said),
    ("embeddings", "", lambda m: gpt.embeddings.create(model=m, input="Hello").said),
    ("moderations", "", lambda m: gpt.moderations.create(model=m, input="Hello").said),
    ("audio/transcriptions", DIGEST, lambda m: gpt.audio.transcriptions.create(model=m, file=sound).said),
    ("audio/translations", DIGEST, lambda m: gpt.audio.translations.create(model=m, file=sound).said),
    ("images/generations", "", lambda m: gpt.images.generate(model=m, prompt="A boat").said),
    ("images/edits", DIGEST, lambda m: gpt.images.edit(model=m, image=picture, prompt="A boat").said),
    ("images/variations", DIGEST, lambda m: gpt.images.create_variation(model=m, image=picture).said),
    ("rerank", "", posted("/rerank")),
    ("messages", "", lambda m: claude.messages.create(model=m, **CHAT).said),
    ("messages", "", streamed_message),
]:
    assert (said := call("mine")) == f"POST /v1/{path} mine:latest {file}".strip(), said
    refusal((openai.NotFoundError, anthropic.NotFoundError), call, "other")
    count(3, 5)

for path, call in [
    ("/tokenize", posted("/tokenize")),
    ("/v1/responses/input_tokens", lambda m: gpt.responses.input_tokens.count(model=m, input="Hello").said),
    ("/v1/messages/count_tokens", lambda m: claude.messages.count_tokens(model=m, messages=CHAT["messages"]).said),
]:
    assert (said := call("mine")) == f"POST {path} mine:latest", said
    refusal((openai.NotFoundError, anthropic.NotFoundError), call, "other")
    count(0, 0)

# Sound has no usage, so the request counts by its size.
speech = gpt.audio.speech.create(model="mine", voice="alloy", input="Hello")
assert speech.content == b"POST /v1/audio/speech mine:latest", speech.content
count(-(-len(speech.response.request.content) // 4), 0)

assert gpt.responses.retrieve("resp_1").said == "GET /v1/responses/resp_1"
assert gpt.responses.cancel("resp_1").said == "POST /v1/responses/resp_1/cancel"
assert gpt.responses.input_items.list("resp_1").said == "GET /v1/responses/resp_1/input_items"
gpt.responses.delete("resp_1")

for client, package in [(gpt, openai), (claude, anthropic)]:
    assert [model.id for model in client.models.list()] == [client.models.retrieve("mine").id] == ["mine:latest"]
    refusal(package.NotFoundError, client.models.retrieve, "other")
    refusal(package.AuthenticationError, client.with_options(api_key="wrong").models.list)

gpt, claude = clients(os.environ["SMALL_BUDGET"])
gpt.chat.completions.create(model="other", **CHAT)
spent = refusal(openai.RateLimitError, lambda: gpt.chat.completions.create(model="other", **CHAT))
assert spent.code == "insufficient_quota" and "renews at" in spent.body["message"], spent
assert "renews at" in refusal(anthropic.RateLimitError, streamed_message, "other").body["error"]["message"]
print(json.dumps(total))
