"""An HTTP server whose threads share one compiled transformers model. It never waits for a compile.

python examples/serving/server.py
curl localhost:8000 -d '["A fine film.", "Two hours that I want back."]'
"""

import argparse
import json
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torch_threadsafe

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MOST_BYTES, MOST_TEXTS = 1 << 20, 64

Classify = Callable[[list[str]], list[dict[str, float]]]


def classifier(model: Any, tokenizer: Any) -> Classify:
    @torch.inference_mode()
    def classify(texts: list[str]) -> list[dict[str, float]]:
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(model.device)
        scores = model(**batch).logits.softmax(-1).tolist()
        return [{model.config.id2label[label]: score for label, score in enumerate(row)} for row in scores]

    return classify


def make_server(classify: Classify, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def do_POST(self) -> None:
            try:
                if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= MOST_BYTES:
                    raise ValueError(f"the body must have 1 to {MOST_BYTES} bytes")
                texts = json.loads(self.rfile.read(size))
                if not (
                    isinstance(texts, list) and 0 < len(texts) <= MOST_TEXTS and {*map(type, texts)} == {str}
                ):
                    raise ValueError(f"send a JSON list of 1 to {MOST_TEXTS} texts")
            except ValueError as error:
                self.reply(400, {"error": str(error)})
            else:
                self.reply(200, classify(texts))

        def reply(self, status: int, value: object) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Classify texts over HTTP.")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face id or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    torch_threadsafe.install()
    model = AutoModelForSequenceClassification.from_pretrained(args.model).to(args.device)
    compiled = torch_threadsafe.compile_in_background(model)
    make_server(classifier(compiled, AutoTokenizer.from_pretrained(args.model)), args.port).serve_forever()
