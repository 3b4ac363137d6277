"""A JSON server on loopback that can be told to fail."""

import json
import re
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

PAGE = 2  # servers may give fewer items than are asked for


class Refusal(Exception):
    pass


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes


class Loopback:
    def __init__(self):
        self.requests, self.mistakes, self._faults = [], [], []
        self.lock = threading.RLock()
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                owner._serve(self)

            do_POST = do_DELETE = do_PATCH = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        assert not self.mistakes, "\n".join(self.mistakes)

    def fail(self, pattern, how, times=1, after_acting=False):
        """Answer requests like `POST .*/runs` with a status, a `page` of HTML, or `silence`."""
        self._faults += [(pattern, how, after_acting)] * times

    def count(self, pattern):
        return sum(bool(re.fullmatch(pattern, f"{r.method} {r.path}")) for r in self.requests)

    def _serve(self, handler):
        url = urlsplit(handler.path)
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        request = Request(
            handler.command, unquote(url.path), dict(parse_qsl(url.query)), handler.headers, body
        )
        with self.lock:
            self.requests.append(request)
            status, reply = self._outcome(request)
        if status != "silence":
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            content = b"<html>Log in</html>" if status == "page" else content
            handler.send_response(200 if status == "page" else status)
            handler.send_header("Content-Length", str(len(content)))
            handler.end_headers()
            handler.wfile.write(content)

    def _outcome(self, request):
        line = f"{request.method} {request.path}"
        fault = next((f for f in self._faults if re.fullmatch(f[0], line)), None)
        try:
            reply = self.answer(request) if not fault or fault[2] else None
            if fault:
                self._faults.remove(fault)
                raise Refusal(fault[1], "as the test asked")
            return 200, reply
        except Refusal as refusal:
            return refusal.args[0], self.error(*refusal.args)
        except Exception:
            self.mistakes.append(f"{line}\n{traceback.format_exc()}")
            return 400, self.error(400, "the request breaks the contract")


def page_of(items, token):
    start = int(token or 0)
    return items[start : start + PAGE], str(start + PAGE) if start + PAGE < len(items) else ""
