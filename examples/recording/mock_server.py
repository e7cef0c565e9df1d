"""Made-up reviews, and a chat-completions server on 127.0.0.1 whose made-up models classify them.

Run alone, it writes reviews.csv into the current folder, and serves on the port that models.toml names.
"""

import csv
import json
import math
import random
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

PORT = 8099
REVIEWS = 2000
SKILLS = {"small": 1.0, "large": 2.0}
THINGS = ["battery", "screen", "camera", "keyboard", "speaker", "charger", "case", "manual", "remote", "app"]
# The lexicon knows the words of the first phrases in each list, and is misled by the last.
PHRASES = {
    "positive": ["is great", "works", "is never slow", "beats my old one", "grew on me", "is hard to fault"],
    "negative": ["is awful", "broke", "is not good", "died in a week", "went back", "is great, if you nap"],
}


def write_reviews(path: Path, count: int, seed: int) -> None:
    rng = random.Random(seed)
    with path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["prompt", "truth"])
        for _ in range(count):
            truth = rng.choice(list(PHRASES))
            phrase = rng.choice(PHRASES[truth])
            writer.writerow([f"The {rng.choice(THINGS)} of model {rng.randrange(100, 999)} {phrase}.", truth])


def completion(model: str, prompt: str) -> dict[str, Any]:
    """A model sees the truth through noise. Like a real one, it spreads a label over several spellings."""
    sign = 1 if prompt.removesuffix(".").endswith(tuple(PHRASES["positive"])) else -1
    seen = sign * SKILLS[model] + random.Random(model + prompt).gauss()
    positive = 1 / (1 + math.exp(-2 * SKILLS[model] * seen))
    chances = {"Positive": 0.8 * positive, " positive": 0.2 * positive}
    chances |= {"Negative": 0.8 * (1 - positive), " negative": 0.2 * (1 - positive)}
    top = [{"token": token, "logprob": math.log(max(chance, 1e-12))} for token, chance in chances.items()]
    said = max(top, key=lambda entry: entry["logprob"])
    choice = {
        "message": {"role": "assistant", "content": said["token"]},
        "logprobs": {"content": [{**said, "top_logprobs": top}]},
        "finish_reason": "stop",
    }
    usage = {"prompt_tokens": 20 + len(prompt) // 4, "completion_tokens": 1}
    return {"model": model, "choices": [choice], "usage": usage}


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.down: set[str] = set()


class _Handler(BaseHTTPRequestHandler):
    server: MockServer
    # Connections stay open between calls, as they do with a real server.
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model, prompt = request["model"], str(request["messages"][-1]["content"])
        if model not in SKILLS:
            status, reply = 404, {"error": {"message": f"There is no model {model}."}}
        elif model in self.server.down:
            status, reply = 503, {"error": {"message": "The model is overloaded."}}
        else:
            status, reply = 200, completion(model, prompt)
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


if __name__ == "__main__":
    write_reviews(Path("reviews.csv"), REVIEWS, seed=0)
    with MockServer(PORT) as server:
        print(f"Wrote reviews.csv. Serving on 127.0.0.1:{PORT}; Ctrl-C ends it.", flush=True)
        server.serve_forever()
