"""A loopback server that keeps what is posted to it."""

import http.server
import json
import threading

SECRET_PATH = "/hooks/s3cr3t"


class Webhook(http.server.ThreadingHTTPServer):
    def __init__(self, statuses=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.messages, self.statuses, self.pages = [], list(statuses), {}
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.url = self.address + SECRET_PATH

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def taken(self):
        messages, self.messages = self.messages, []
        return messages


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200 and self.path == SECRET_PATH:
            self.server.messages.append(message)
        self._reply(status, "")

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self._reply(200 if page else 404, json.dumps(page))

    def _reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
