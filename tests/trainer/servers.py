"""A stand-in for vLLM, on a port of its own."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.trainer.chat_models import greedy, make_target


@contextmanager
def stand_in(fault=lambda number, body: None, context=None, location=None):
    """Yields its URL, and how many requests were under way as each came. `fault` may give the reply."""
    model, lock, under_way, loads = make_target("llama"), threading.Lock(), set(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if context and self.path == "/v1/models" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"data": [{"id": "served", "max_model_len": context}]}).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                under_way.add(self)
                loads.append(len(under_way))
                number = len(loads)
            body["authorization"] = self.headers["Authorization"]
            status, reply = fault(number, body) or (200, self.complete(body))
            under_way.remove(self)
            if status:  # Otherwise the connection just drops.
                self.send_response(status if self.path.startswith("/v1/completions") else 404)
                if location:
                    self.send_header("Location", location)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        def complete(self, body):
            if isinstance(body["prompt"], str):  # The first contact.
                return {"choices": [{"text": ""}]}
            tokens = greedy(model, body["prompt"], body["max_tokens"])
            choice = {"text": "ignored", "token_ids": tokens, "finish_reason": "length"}
            return {"choices": [choice], "usage": {"prompt_tokens": len(body["prompt"])}}

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", loads
        finally:
            server.shutdown()
