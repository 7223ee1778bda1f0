"""A fault-injecting HTTP proxy on loopback, in front of a real server."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FaultInjectingProxy(ThreadingHTTPServer):
    """Each request consumes the first item of `faults`.

    An integer is a status to respond with. "drop" discards the server's response, "truncate" sends
    half of its body, and None forwards it unchanged.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.faults, self.request_count, self.retry_after_s = [], 0, 0
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def forward_request(self):
        proxy = self.server
        proxy.request_count += 1
        fault = proxy.faults.pop(0) if proxy.faults else None
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if isinstance(fault, int):
            headers = {"Retry-After": proxy.retry_after_s, "Content-Length": 0}
            self.write_response(fault, headers, b"")
            return
        headers = dict(self.headers)
        response = proxy.upstream.request(self.command, self.path, content=body, headers=headers)
        if fault != "drop":
            byte_count = len(response.content) // (2 if fault == "truncate" else 1)
            self.write_response(
                response.status_code, response.headers, response.content[:byte_count]
            )

    do_GET = do_POST = do_DELETE = forward_request

    def write_response(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
