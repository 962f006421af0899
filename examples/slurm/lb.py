"""Stands in for a load balancer in front of judges. It only answers the health check."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer


class Health(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"status": "ok", "healthy_backends": 1, "total_backends": 1}).encode())


if __name__ == "__main__":
    HTTPServer(("", 8100), Health).serve_forever()
