"""A proxy in front of a test's own server, for the faults that a real service has at times."""

import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`answer(request)` may return a status and a body, in place of the server's.

    `headers` are added to every answer.
    """

    request_queue_size = 128

    def __init__(self, port=None):
        super().__init__(("127.0.0.1", 0), _Request)
        self.port, self.address = port, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.headers, self.answer = [], {}, lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    cut = False
    """Whether the connection breaks in the middle of the answer."""

    def relay(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        if answer := self.server.answer(self):
            status, body = answer
            headers = {"Content-Length": str(len(body))}
        else:
            connection = HTTPConnection("127.0.0.1", self.server.port)
            del self.headers["Expect"]
            connection.request(self.command, self.path, self.body, dict(self.headers))
            with connection.getresponse() as response:
                status, body, headers = response.status, response.read(), dict(response.headers)
            connection.close()
            headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in (headers | self.server.headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.cut else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
