"""`widthwise dashboard`: a read-only page, on loopback."""

import hashlib
import logging
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import flask
from flask import request
from waitress.server import create_server

from ...trainer import files
from ...trainer.errors import UserError
from ..stored.find import DAMAGE
from ..views.charts import Axis, Span
from ..views.saved_page import PAGE, PLOTLY
from .library import Library, NotFoundError, View

# Plotly sets inline styles, and draws heat maps and saved pictures as data or blob images.
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"


def _axis_and_span() -> tuple[Any, Span]:
    """The x axis that the request asks for, and the part of it that is zoomed in on, if any."""
    axis = request.args.get("x", "step")
    if axis not in get_args(Axis):
        flask.abort(400)
    start = request.args.get("from", math.nan, float)
    end = request.args.get("to", math.nan, float)
    span = (start, end) if start < end else None
    return axis, span


def application(root: Path) -> flask.Flask:
    """The page, and the JSON views of the runs and studies under `root`."""
    app = flask.Flask(__name__, static_folder=PAGE, static_url_path="")
    # Or a web page could point a name of its own at this machine, and read the runs.
    app.config["TRUSTED_HOSTS"] = ["localhost", "127.0.0.1"]
    app.json.sort_keys = False  # type: ignore[attr-defined]
    library = Library(root)
    one_at_a_time = threading.Lock()

    def answer(view: Callable[[], View], version: Callable[[], str] | None = None) -> Any:
        """Respond with that view. With a `version`, a view that the page already has is not even computed."""
        try:
            with one_at_a_time:
                tag = hashlib.sha256(version().encode()).hexdigest() if version else None
                if tag and tag in request.if_none_match:
                    return "", 304
                response = flask.jsonify(files.finite(view()))
        except NotFoundError as error:
            return {"error": str(error)}, 404
        except (*DAMAGE, IndexError) as error:
            return {"error": f"This cannot be read: {error}"}, 422
        if tag:
            response.set_etag(tag)
        else:
            response.add_etag()
        return response.make_conditional(request)

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/plotly.min.js")
    def plotly() -> flask.Response:
        return flask.send_file(PLOTLY)

    @app.get("/api/index")
    def index() -> Any:
        return answer(library.index)

    @app.get("/api/run")
    def run() -> Any:
        name = request.args["name"]
        axis, span = _axis_and_span()
        return answer(lambda: library.run(name, axis, span), lambda: library.version([name]))

    @app.get("/api/compare")
    def compare() -> Any:
        names = list(dict.fromkeys(request.args.getlist("run")))
        axis, span = _axis_and_span()
        return answer(lambda: library.comparison(names, axis, span), lambda: library.version(names))

    @app.get("/api/study")
    def study() -> Any:
        name = request.args["name"]
        return answer(lambda: library.study(name, "narrow" in request.args))

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        response.headers.update({"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff"})
        return response

    return app


def serve(folder: str, port: int, ready: Callable[[str], None]) -> None:
    """Serve the dashboard until Ctrl-C. `ready` is called with its address."""
    if not 0 <= port < 2**16:
        raise UserError(f"--port {port} should be from 0 to 65535")
    root = Path(folder).expanduser().resolve()
    if not root.is_dir() and (folder != "runs" or root.exists()):
        raise UserError(f"there is no folder {root}")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a page that waits for the index is no news
    try:
        server: Any = create_server(application(root), host="127.0.0.1", port=port)
    except OSError as error:
        raise UserError(f"cannot listen on port {port} ({error}); name another with --port, or 0 for any") from None
    ready(f"http://127.0.0.1:{server.effective_port}/")
    server.run()
