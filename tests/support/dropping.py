"""Stands between a client and a server on loopback, and loses some of what passes."""

import contextlib
import http.client
import random
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def dropping(address, share):
    """Give a URL, and the list of faults: a request that is lost or refused, or a reply cut off."""
    faults, draw = [], random.Random(0)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = (
                draw.choice(["request", "busy", "reply", "half"]) if draw.random() < share else ""
            )
            faults.extend(filter(None, [fault]))
            if fault == "busy":
                return self.send_error(503)
            if fault != "request":
                with contextlib.closing(http.client.HTTPConnection(address)) as server:
                    headers = {k: v for k, v in self.headers.items() if k != "Expect"}
                    server.request(self.command, self.path, body, headers)
                    content = (reply := server.getresponse()).read()
            if fault not in ("request", "reply"):
                self.send_response_only(reply.status)
                own = {k: v for k, v in reply.getheaders() if k != "Transfer-Encoding"}
                for pair in ({"Content-Length": len(content)} | own).items():
                    self.send_header(*pair)
                self.end_headers()
                self.wfile.write(content[: len(content) // 2] if fault else content)
            if fault:
                self.close_connection = True
                self.connection.shutdown(socket.SHUT_RDWR)

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    Handler.disable_nagle_algorithm = True
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", faults
        finally:
            proxy.shutdown()
