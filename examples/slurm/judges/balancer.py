"""A small balancer: `balancer.py HOST PORT BACKEND,BACKEND... BACKEND_PORT`. It does not stream.

Each POST goes to the next backend. Any GET counts the healthy ones, in the form that `expected_backends` reads.
"""

import itertools
import json
import sys
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

HOST, PORT, BACKENDS, BACKEND_PORT = sys.argv[1], int(sys.argv[2]), sys.argv[3].split(","), int(sys.argv[4])
TURNS = itertools.cycle(BACKENDS)


def ask(backend: str, path: str, body: bytes | None, seconds: float) -> tuple[int, bytes]:
    try:
        with closing(HTTPConnection(backend, BACKEND_PORT, timeout=seconds)) as connection:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()
    except (OSError, HTTPException) as error:
        return 502, json.dumps({"error": f"{backend}: {error}"}).encode()


class Balancer(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        healthy = sum(ask(backend, "/health", None, 2)[0] == 200 for backend in BACKENDS)
        health = {"status": "ok", "healthy_backends": healthy, "total_backends": len(BACKENDS)}
        self.answer(200, json.dumps(health).encode())

    def do_POST(self) -> None:
        self.answer(*ask(next(TURNS), self.path, self.rfile.read(int(self.headers["Content-Length"])), 600))

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingTCPServer.allow_reuse_address = True
ThreadingTCPServer((HOST, PORT), Balancer).serve_forever()
