"""A scripted model behind a loopback server that the real OpenAI and Anthropic SDKs can talk to.

with StandIn("Hello", Reply(calls=[ToolCall("c1", "search", {"q": "x"})])) as model:
    client = openai.OpenAI(**model.openai_options)
    ...
    model.requests  # The JSON bodies that it was sent.
"""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agentstate.records.parts import ToolCall


@dataclass
class Reply:
    """A turn of the model. With a `status` other than 200 it is a refusal, whose message is `text`."""

    text: str = ""
    calls: Sequence[ToolCall] = ()
    status: int = 200


class StandIn:
    """Gives the replies of its script in turn, and then those of `then(request)`. A string is a text reply."""

    def __init__(self, *script, then=lambda request: Reply("the script has run out", status=400)):
        self.requests = []
        self._script = iter(script)
        self._then = then
        self._lock = threading.Lock()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True)
        self._thread.start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.anthropic_options = {"base_url": self.url, "api_key": "stand-in", "max_retries": 0}
        self.openai_options = {**self.anthropic_options, "base_url": f"{self.url}/v1"}
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def reply_to(self, request):
        with self._lock:
            self.requests.append(request)
            reply = next(self._script, None)
        reply = self._then(request) if reply is None else reply
        return Reply(reply) if isinstance(reply, str) else reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = _APIS.get(self.path.partition("?")[0])
        reply = self.server.model.reply_to(request) if api else Reply(f"no API at {self.path}", status=404)
        streamed = reply.status == 200 and request.get("stream")
        self.send_response(reply.status)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.end_headers()
        if reply.status != 200:
            error = {"type": "invalid_request_error", "message": reply.text}
            pieces = [json.dumps({"type": "error", "error": error})]
        else:
            whole, stream = api
            pieces = stream(request, reply) if streamed else [json.dumps(whole(request, reply))]
        for piece in pieces:
            self.wfile.write(piece.encode())

    def log_message(self, *args):
        pass


def _pieces(text):
    return re.findall(".{1,8}", text, re.DOTALL)


def _tokens(request, reply):
    """Made-up usage, in and out, that grows with the text."""
    return len(json.dumps(request)) // 4, len(reply.text) // 4 + len(reply.calls)


def _chat_call(call, arguments):
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _chat(request, reply):
    message = {"role": "assistant", "content": reply.text or None}
    if reply.calls:
        message["tool_calls"] = [_chat_call(call, json.dumps(call.arguments)) for call in reply.calls]
    sent, made = _tokens(request, reply)
    return {
        "id": "chatcmpl-stand-in",
        "object": "chat.completion",
        "created": 0,
        "model": request["model"],
        "choices": [
            {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}
        ],
        "usage": {"prompt_tokens": sent, "completion_tokens": made, "total_tokens": sent + made},
    }


def _chat_stream(request, reply):
    whole = _chat(request, reply)

    def chunk(choices, usage=None):
        body = {**whole, "object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(body)}\n\n"

    def delta(finish_reason=None, **fields):
        return chunk([{"index": 0, "delta": fields, "finish_reason": finish_reason}])

    yield delta(role="assistant")
    for piece in _pieces(reply.text):
        yield delta(content=piece)
    for index, call in enumerate(reply.calls):
        yield delta(tool_calls=[{"index": index, **_chat_call(call, "")}])
        for piece in _pieces(json.dumps(call.arguments)):
            yield delta(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    yield delta(whole["choices"][0]["finish_reason"])
    if (request.get("stream_options") or {}).get("include_usage"):
        yield chunk([], whole["usage"])
    yield "data: [DONE]\n\n"


def _message(request, reply):
    text = [{"type": "text", "text": reply.text}] if reply.text else []
    calls = [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in reply.calls]
    sent, made = _tokens(request, reply)
    return {
        "id": "msg_stand_in",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": text + calls,
        "stop_reason": "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": sent, "output_tokens": made},
    }


def _message_stream(request, reply):
    whole = _message(request, reply)

    def event(type, **fields):
        return f"event: {type}\ndata: {json.dumps({'type': type, **fields})}\n\n"

    yield event("message_start", message={**whole, "content": [], "stop_reason": None})
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            empty = {**block, "text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(block["text"])]
        else:
            empty = {**block, "input": {}}
            pieces = _pieces(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        yield event("content_block_start", index=index, content_block=empty)
        for delta in deltas:
            yield event("content_block_delta", index=index, delta=delta)
        yield event("content_block_stop", index=index)
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield event("message_delta", delta=stop, usage=whole["usage"])
    yield event("message_stop")


_APIS = {"/v1/chat/completions": (_chat, _chat_stream), "/v1/messages": (_message, _message_stream)}
