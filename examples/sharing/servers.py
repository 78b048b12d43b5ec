"""One text-generation pipeline, served from threads by FastAPI, Flask or Gradio, with its weights held once.

python examples/sharing/servers.py fastapi
curl 'localhost:8000/complete?prompt=Once+upon+a+time&tokens=20'
"""

import argparse
from typing import Any

import transformers

import torch_threadsafe

MODEL = "HuggingFaceTB/SmolLM2-135M"
POOL_SIZE, MOST_TOKENS, MOST_CHARACTERS, PATIENCE = 4, 256, 4000, 60

Pool = torch_threadsafe.Replicas[Any]


def complete(pool: Pool, prompt: str, tokens: int) -> str:
    if not (0 < len(prompt) <= MOST_CHARACTERS and 0 < tokens <= MOST_TOKENS):
        raise ValueError(f"give a prompt of 1 to {MOST_CHARACTERS} characters, and 1 to {MOST_TOKENS} tokens")
    with pool.borrow(timeout=PATIENCE) as pipeline:
        return str(pipeline(prompt, max_new_tokens=tokens, do_sample=False)[0]["generated_text"])


def fastapi_app(pool: Pool) -> Any:
    from fastapi import FastAPI, HTTPException

    app = FastAPI()

    @app.get("/complete")
    def endpoint(prompt: str, tokens: int = 20) -> str:  # `def`, so it runs on a thread
        try:
            return complete(pool, prompt, tokens)
        except (ValueError, TimeoutError) as error:
            raise HTTPException(400 if isinstance(error, ValueError) else 503, str(error)) from error

    return app


def flask_app(pool: Pool) -> Any:
    from flask import Flask, jsonify, request

    app = Flask(__name__)
    app.register_error_handler(ValueError, lambda error: (jsonify(detail=str(error)), 400))
    app.register_error_handler(TimeoutError, lambda error: (jsonify(detail=str(error)), 503))

    @app.get("/complete")
    def endpoint() -> Any:
        return jsonify(complete(pool, request.args.get("prompt", ""), int(request.args.get("tokens", 20))))

    return app


def gradio_app(pool: Pool) -> Any:
    import gradio

    def endpoint(prompt: str, tokens: int) -> str:
        try:
            return complete(pool, prompt, tokens)
        except (ValueError, TimeoutError) as error:
            raise gradio.Error(str(error)) from error

    return gradio.Interface(
        endpoint,
        ["text", gradio.Slider(1, MOST_TOKENS, 20, step=1)],
        "text",
        api_name="complete",
        concurrency_limit=POOL_SIZE,  # Gradio's default is one call at a time.
        flagging_mode="never",
        analytics_enabled=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Complete texts over HTTP.")
    parser.add_argument("framework", choices=["fastapi", "flask", "gradio"])
    parser.add_argument("--model", default=MODEL, help="a Hugging Face id or a folder")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    torch_threadsafe.install()
    pool = torch_threadsafe.Replicas(transformers.pipeline("text-generation", args.model), size=POOL_SIZE)
    if args.framework == "fastapi":
        import uvicorn

        uvicorn.run(fastapi_app(pool), host="127.0.0.1", port=args.port)
    elif args.framework == "flask":
        flask_app(pool).run("127.0.0.1", args.port)
    else:
        gradio_app(pool).launch(server_name="127.0.0.1", server_port=args.port)
