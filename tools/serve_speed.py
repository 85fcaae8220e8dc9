"""Time `llama-cpp serve` under streaming clients, in turns with bare decoding of as many sequences.

The prompts are read beforehand, so the time is that of generating: from the first request to the last byte.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection

COMMAND = [sys.executable, "-m", "llama_cpp"]


def ask(port: int, n_tokens: int, client: int) -> str:
    body = {
        "prompt": [1000 + client, 2000, 3000],
        "max_tokens": n_tokens,
        "seed": client,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    events = [line[6:] for line in connection.getresponse() if line.startswith(b"data: {")]
    connection.close()
    *chunks, last = map(json.loads, events)
    if last["usage"]["completion_tokens"] != n_tokens:
        raise SystemExit(f"Client {client} got {last}.")
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def bare_rate(model: str, n_clients: int) -> float:
    command = [*COMMAND, "bench", model, "--cases", f"tg16x{n_clients}", "-r", "1", "--json"]
    (case,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["cases"]
    return float(case["tokens_per_second"])


def measure(port: int, args: argparse.Namespace) -> None:
    clients, served, bare = range(args.clients), 0.0, 0.0
    with ThreadPoolExecutor(args.clients) as pool:
        list(pool.map(partial(ask, port, 1), clients))
        for _ in range(args.rounds):
            bare = max(bare, bare_rate(args.model, args.clients))
            start = time.perf_counter()
            texts = list(pool.map(partial(ask, port, args.tokens), clients))
            served = max(served, args.clients * args.tokens / (time.perf_counter() - start))
    print(f"served {served:.1f} tokens/s, bare {bare:.1f}, share {served / bare:.1%}")
    n_same = sum(ask(port, args.tokens, client) == texts[client] for client in clients)
    print(f"{n_same} of {args.clients} texts equal those of a client alone; {len(set(texts))} are distinct")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=32, help="for each client")
    parser.add_argument("--rounds", type=int, default=3, help="the best of each side counts")
    args = parser.parse_args()
    with subprocess.Popen(
        [*COMMAND, "serve", args.model, "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stderr
            line = next(line for line in server.stderr if "Serving" in line or "error" in line)
            measure(int(line.rpartition(":")[2].partition("/")[0]), args)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
