"""A stand-in for W&B's server on loopback. It keeps each run's rows at the offsets that the client gives."""

import gzip
import json
import os
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = {"WANDB_API_KEY": "0" * 40}


class Server(ThreadingHTTPServer):
    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), Handler)
        self.asked, self.lines, self.faults = [], defaultdict(list), []  # the lines are by project and run
        self.refusing = False  # the row stream
        self.variables = KEY | {"WANDB_BASE_URL": f"http://{address}:{self.server_port}"}

    @property
    def environment(self):
        return os.environ | self.variables

    def history(self, project="widthwise"):
        """Of the project's only run."""
        (lines,) = (lines for (own, _), lines in self.lines.items() if own == project and lines)
        rows = [json.loads(line) for line in lines]
        assert not self.faults and [row["_step"] for row in rows] == sorted({row["_step"] for row in rows})
        return rows

    def steps(self, project="widthwise"):
        return [row["step"] for row in self.history(project) if "train/loss" in row]

    def handle_error(self, *_):
        """A client may be killed."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        asked = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("file_stream") and self.server.refusing:
            return self.answer(b"", 401)
        self.server.asked.append(asked)
        if sent := asked.get("files", {}).get("wandb-history.jsonl"):
            lines, offset = self.server.lines[tuple(self.path.split("/")[-3:-1])], sent["offset"]
            if offset > len(lines) or lines[offset:] != sent["content"][: len(lines) - offset]:
                self.server.faults.append(f"rows at {offset}, of {len(lines)}")
            lines[offset:] = sent["content"]
        return self.answer(
            json.dumps({"data": self.data(asked.get("query", ""), asked.get("variables") or {})}).encode()
        )

    def data(self, query, given):
        project = {"id": "p", "name": given.get("project") or "widthwise", "entity": {"id": "e", "name": "lab"}}
        data = {
            "viewer": {"id": "u", "entity": "lab", "username": "me", "teams": {"edges": []}},
            "upsertBucket": {"bucket": {"id": "b", "name": given.get("name"), "project": project}},
            "upsertView": {"view": {"id": "v", "name": "nw-abc-v"}},
        }
        if "createRunFiles" in query:
            place = f"{self.server.variables['WANDB_BASE_URL']}/file"
            listed = [{"name": name, "uploadUrl": place} for name in given["files"]]
            data["createRunFiles"] = {"runID": "b", "uploadHeaders": [], "files": listed}
        if "RunResumeStatus" in query and (lines := self.server.lines[project["name"], given["name"]]):
            run = {"id": "b", "name": given["name"], "summaryMetrics": "{}", "config": "{}", "wandbConfig": '{"t": 1}'}
            run |= {"historyLineCount": len(lines), "historyTail": json.dumps(lines[-1:]), "eventsTail": "[]"}
            data["model"] = project | {"bucket": run | {"logLineCount": 0, "eventsLineCount": 0}}
        return data

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.answer(b"")

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(make=Server):
    with make() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
