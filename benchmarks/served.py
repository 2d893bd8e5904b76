"""`mlmfast serve` beside `Encoder` itself, and beside a plain FastAPI server around sentence-transformers.

    python -m benchmarks.served [--model NAME] [--texts FILE] [--clients N] [--soak REQUESTS]

The clients run in this process, on the same cores as the server. With `--soak`, they send that many requests, of which
some are too large, malformed, slow or abandoned, and every answer is checked.
"""

import argparse
import asyncio
import base64
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import mlmfast
from mlmfast.cli.demo_run import paragraphs

PLAIN_SERVER = """
import base64, sys, uvicorn, fastapi
from sentence_transformers import SentenceTransformer
model, app = SentenceTransformer(sys.argv[1], device="cpu"), fastapi.FastAPI()

@app.post("/v1/embeddings")
async def embeddings(request: dict):  # In turn, which on few cores is faster than in FastAPI's threads.
    return {"data": [{"embedding": base64.b64encode(model.encode(request["input"]).tobytes()).decode()}]}

uvicorn.run(app, port=int(sys.argv[2]), log_level="error")
"""
PAUSE = 0.3  # for the last contender's threads to stop spinning


@contextmanager
def server(*arguments: str) -> Iterator[int]:
    """The port follows the arguments."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, *arguments, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                if process.poll() is not None:
                    raise SystemExit("a server did not start")
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def request_for(body: bytes, path: str = "/v1/embeddings", method: str = "POST") -> bytes:
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


def request_to_embed(text: str) -> bytes:
    return request_for(json.dumps({"input": text, "encoding_format": "base64"}).encode())


async def response(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    return int(head[9:12]), await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))


def vector_in(body: bytes) -> np.ndarray:
    return np.frombuffer(base64.b64decode(json.loads(body)["data"][0]["embedding"]), "<f4")


async def seconds_for(port: int, texts: list[str], clients: int, expected: np.ndarray) -> float:
    """Each client sends a text when it has the last one's answer."""
    pending, bodies = iter(enumerate(map(request_to_embed, texts))), {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, request in pending:
            writer.write(request)
            _, bodies[index] = await response(reader)
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    seconds = time.perf_counter() - start
    np.testing.assert_allclose([vector_in(bodies[index]) for index in range(len(texts))], expected, atol=1e-4)
    return seconds


def compare(options: argparse.Namespace, texts: list[str], encoder: mlmfast.Encoder, ours: int) -> None:
    expected, few = encoder.embed(texts), texts[:200]

    def timed(action: Any) -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    def after_a_pause(run: Any) -> float:
        time.sleep(PAUSE)
        return run()

    with server("-c", PLAIN_SERVER, options.model) as plain:
        contenders = {
            "Encoder on a list": lambda: timed(lambda: encoder.embed(texts)),
            "serve": lambda: asyncio.run(seconds_for(ours, texts, options.clients, expected)),
            "plain server": lambda: asyncio.run(seconds_for(plain, texts, options.clients, expected)),
            "Encoder, one by one": lambda: timed(lambda: [encoder.embed(text) for text in few]),
            "serve, one by one": lambda: asyncio.run(seconds_for(ours, few, 1, expected[: len(few)])),
        }
        _, *rounds = ({name: after_a_pause(run) for name, run in contenders.items()} for _ in range(options.rounds + 1))
    figures = {
        "serve, texts/s": [len(texts) / own["serve"] for own in rounds],
        "Share of Encoder's rate on a list": [own["Encoder on a list"] / own["serve"] for own in rounds],
        "Times the plain server's rate": [own["plain server"] / own["serve"] for own in rounds],
        "ms added to a lone request": [
            1000 * (own["serve, one by one"] - own["Encoder, one by one"]) / len(few) for own in rounds
        ],
    }
    for name, values in figures.items():
        print(f"| {name} | {statistics.median(values):,.2f} ({min(values):,.2f} to {max(values):,.2f}) |")


async def soak(port: int, texts: list[str], expected: np.ndarray, requests: int, clients: int) -> None:
    pending, outcomes, rng = iter(range(requests)), Counter[str](), random.Random(0)
    bad = {"too large": (request_for(b" " * 2_100_000), 413), "malformed": (request_for(b'{"input": ["a", '), 400)}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number in pending:
            kind = rng.choices(["good", "too large", "malformed", "slow", "abandoned"], [88, 1, 5, 1, 5])[0]
            index = rng.randrange(len(texts))
            request, wanted = bad.get(kind, (request_to_embed(texts[index]), 200))
            if kind == "abandoned":  # before the end of the body, or before the answer
                writer.write(request[: rng.choice([-5, None])])
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
            else:
                writer.write(request[:-5])
                await asyncio.sleep(0.2 if kind == "slow" else 0)
                writer.write(request[-5:])
                status, body = await response(reader)
                assert status == wanted, (kind, status)
                assert status != 200 or np.allclose(vector_in(body), expected[index], atol=1e-4), "another's answer"
            outcomes[kind] += 1
            if (number + 1) % (requests // 10) == 0:
                writer.write(request_for(b"", "/metrics", "GET"))
                metrics = (await response(reader))[1].decode()
                memory = float(re.findall(r"^process_resident_memory_bytes (.*)", metrics, re.MULTILINE)[0])
                print(f"After {number + 1:,} requests: {memory / 1e6:,.0f} MB", flush=True)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    print(dict(outcomes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=Path, help="one on each line; default: sentences of Python's help")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int)
    options = parser.parse_args()
    if options.texts is None:
        texts = [sentence for text in paragraphs() for sentence in text.split(". ") if 20 < len(sentence) < 200]
    else:
        texts = options.texts.read_text().splitlines()
    texts, encoder = texts[: options.count], mlmfast.Encoder.from_pretrained(options.model, device="cpu")
    with server("-m", "mlmfast", "serve", "--model", options.model, "--device", "cpu", "--port") as port:
        if options.soak is None:
            compare(options, texts, encoder, port)
        else:
            asyncio.run(soak(port, texts, encoder.embed(texts), options.soak, options.clients))


if __name__ == "__main__":
    main()
