"""Stands in for a server that has every route, which no real one does. It prints its URL.

Each reply says what the request had, so that a client can see what came through. Each uses 3 tokens in and 5 out.
"""

import hashlib
import json
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OPENAI = {"prompt_tokens": 3, "completion_tokens": 5, "total_tokens": 8}
USAGE = {"input_tokens": 3, "output_tokens": 5}


def events(path, said, request):
    if path == "/v1/messages":
        message = {"id": "msg_1", "type": "message", "role": "assistant", "content": []}
        yield {"type": "message_start", "message": message | {"usage": USAGE | {"output_tokens": 1}}}
        yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": said}}
        yield {"type": "content_block_stop", "index": 0}
        yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}
        yield {"type": "message_stop"}
    elif path == "/v1/responses":
        yield {"type": "response.output_text.delta", "delta": said}
        yield {"type": "response.completed", "response": {"id": "resp_1", "usage": USAGE}}
    else:
        yield {"choices": [{"index": 0, "delta": {"content": said}, "text": said, "finish_reason": "stop"}]}
        if request["stream_options"]["include_usage"]:
            yield {"choices": [], "usage": OPENAI}


class Origin(BaseHTTPRequestHandler):
    def request_fields(self):
        body, kind = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.headers.get("Content-Type", "")
        if not kind.startswith("multipart/"):
            return json.loads(body or "{}")
        form = message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body, policy=policy.HTTP)
        fields = {}
        for part in form.iter_parts():
            value = part.get_payload(decode=True)
            name = part.get_param("name", header="Content-Disposition")
            fields[name] = hashlib.sha256(value).hexdigest() if part.get_filename() else value.decode()
        return fields

    def answer(self):
        request, kind = self.request_fields(), "application/json"
        keys = [name for name in ("Authorization", "X-Api-Key") if name in self.headers]
        file = request.get("file") or request.get("image")
        said = " ".join(filter(None, [self.command, self.path, request.get("model"), file, *keys]))
        if self.path == "/v1/models":
            body = json.dumps({"data": [{"id": "mine:latest"}, {"id": "other"}]})
        elif self.path == "/v1/audio/speech":
            body, kind = said, "audio/mpeg"
        elif request.get("stream"):
            named = ((f"event: {it['type']}\n" if "type" in it else "", it) for it in events(self.path, said, request))
            body, kind = "".join(f"{name}data: {json.dumps(it)}\n\n" for name, it in named), "text/event-stream"
        else:
            usage = OPENAI if "completions" in self.path else USAGE
            body = json.dumps({"id": "resp_1", "said": said, "data": [{"embedding": [0.5]}], "usage": usage})
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_POST = do_DELETE = answer


server = ThreadingHTTPServer(("127.0.0.1", 0), Origin)
print(f"http://127.0.0.1:{server.server_port}")
server.serve_forever()
