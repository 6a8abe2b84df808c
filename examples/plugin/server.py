"""A toy engine that answers with a prompt's commonest line: server.py PORT [--mended]"""

import json
import re
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from statistics import mode


class Engine(BaseHTTPRequestHandler):
    buffer = ""

    def do_POST(self) -> None:
        with suppress(ValueError, OSError):  # the client hung up
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, answer = self.generate(body["inputs"], body["max_new_tokens"], body.get("stop"))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def generate(self, prompt: str, room: int, stop: list[str] | None) -> tuple[int, object]:
        if (length := len(re.findall(r"\w+|\S", prompt))) > 2048:
            return 422, {"error": "`inputs` must have less than 2048 tokens"}
        lines = prompt.splitlines()
        said = mode([line for line in lines if "menu is" in line] or lines)
        text, left = " ".join((Engine.buffer + said).split()[:room]), ""
        if stop:
            text, _, left = text.partition(stop[0])
        Engine.buffer = "" if "--mended" in sys.argv or not left else f"{left} "
        return 200, {"generated_text": text, "finish_reason": "stop", "input_length": length}


class Server(HTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    Server(("127.0.0.1", int(sys.argv[1])), Engine).serve_forever()
