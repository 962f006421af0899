"""Stands in for a model server: `judge.py HOST PORT`. It passes any text of three words or more."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer


class Judge(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer({})

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        verdict = "pass" if len(request["messages"][-1]["content"].split()) >= 3 else "fail"
        self.answer({"choices": [{"message": {"role": "assistant", "content": verdict}}]})

    def answer(self, body: object) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    host, port = sys.argv[1:]
    print(f"Judging on {host} with GPUs {os.environ.get('CUDA_VISIBLE_DEVICES')}", flush=True)
    ThreadingTCPServer.allow_reuse_address = True
    ThreadingTCPServer((host, int(port)), Judge).serve_forever()
