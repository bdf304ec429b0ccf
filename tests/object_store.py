"""Object stores on loopback that have bad minutes: moto's S3 server behind a gate, and a hub with one repository."""

import hashlib
import http.client
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class _Server(ThreadingHTTPServer):
    """`answer` gives each request's status, headers and body."""

    request_queue_size = 128
    daemon_threads = True

    def __init__(self, address="127.0.0.1"):
        server = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            wbufsize = -1

            def do_GET(self):
                self.wfile.flush()  # any "100 Continue"
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, headers, content = server.answer(self.command, self.path, self.headers, body)
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(content)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

            do_HEAD = do_PUT = do_DELETE = do_POST = do_GET

        super().__init__((address, 0), Handler)
        self.url = f"http://{address}:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):  # a client has hung up
        pass


def _s3_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


class Gate(_Server):
    """Passes requests on to the S3 server at `port`, unless one of its attributes says otherwise."""

    def __init__(self, port, address="127.0.0.1"):
        self.port = port
        self.is_down = False
        self.key = "lab"  # the one that it accepts
        self.may_list = True
        self.delay = 0
        self.refused = self.at_once = self.most_at_once = 0
        self._counting = threading.Lock()
        super().__init__(address)

    def answer(self, method, path, headers, body):
        has_the_key = f"Credential={self.key}/" in headers.get("Authorization", "")
        if self.is_down or not has_the_key:
            self.refused += 1
            return _s3_error(503, "SlowDown") if self.is_down else _s3_error(403, "InvalidAccessKeyId")
        with self._counting:
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
        time.sleep(self.delay)
        with self._counting:
            self.at_once -= 1

        upstream = http.client.HTTPConnection("127.0.0.1", self.port)
        upstream.request(method, path, body, {name: value for name, value in headers.items() if name != "Expect"})
        answer = upstream.getresponse()
        content = answer.read()
        if not self.may_list and (answer.status == 404 or "list-type" in path):  # S3 then hides what is missing
            return _s3_error(403, "AccessDenied")
        kept = {name: value for name, value in answer.getheaders() if name not in ("Connection", "Transfer-Encoding")}
        return answer.status, kept, content


class Hub(_Server):
    """The data set lab/corpus, with `files` in it. It counts its requests, and the bytes of files that it sends."""

    def __init__(self):
        self.files = {}
        self.requests = self.sent = 0
        super().__init__()

    def put(self, name, content):
        self.files[name] = content, hashlib.sha1(content).hexdigest()

    def answer(self, method, path, headers, body):
        self.requests += 1
        path = urlsplit(path).path
        if "/resolve/" in path:
            content, oid = self.files[path.rpartition("/")[2]]
            first, last = map(int, re.findall(r"\d+", headers["Range"]))
            self.sent += len(content[first : last + 1])
            return 206, {"ETag": f'"{oid}"'}, content[first : last + 1]
        entries = [
            {"type": "file", "path": name, "size": len(one), "oid": oid} for name, (one, oid) in self.files.items()
        ]
        if "/paths-info/" in path:
            wanted = parse_qs(body.decode())["paths"]
            entries = [entry for entry in entries if entry["path"] in wanted]
        elif "/tree/" not in path:
            entries = {"id": "lab/corpus"}
        return 200, {"Content-Type": "application/json"}, json.dumps(entries).encode()
