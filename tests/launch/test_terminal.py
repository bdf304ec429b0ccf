"""What the terminal says to someone who is new: the help, and the errors for keys and names that do not exist."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from support import refusal
from widthwise._src.launch.cli.table import BY_JOB, COMMANDS, build_parser


def test_the_help_lists_every_command_once_under_a_job():
    assert sorted(name for names in BY_JOB.values() for name in names) == sorted(COMMANDS)
    lines = build_parser().format_help().splitlines()
    assert lines[lines.index("Use a model:") + 1].split()[0] == "eval"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("model.widht", "model.width"),
        ("model.n_layers", "model.depth"),
        ("model.n_layer", "model.depth"),
        ("train.batch", "train.batch_size"),
        ("train.batchsize", "train.batch_size"),
        ("schedule.warmup_steps", "schedule.warmup"),
        ("trian.steps", "train.steps"),
        ("model.rope_theta", "model.rope_base"),
        ("data.tokeniser", "data.tokenizer"),
    ],
)
def test_a_slip_gets_the_key_that_was_meant(typed, meant):
    assert refusal("train", f"{typed}=1").endswith(f"did you mean {meant}?")


@pytest.mark.parametrize("typed", ["model.banana_rank", "model.rope_sauce", "train.label_smoothing", "optim.nesterov"])
def test_a_key_that_only_shares_letters_with_ours_gets_no_guess(typed):
    assert "did you mean" not in refusal("train", f"{typed}=1")


@pytest.mark.parametrize(
    ("typed", "instead"),
    [
        ("model.lora_rank", "model.init_from"),
        ("+peft.r", "model.init_from"),
        ("gradient_accumulation_steps", "train.batch_size"),
        ("train.dpo_beta", "trl"),
        ("parallel.tensor", "parallel.sharding"),
        ("model.tensor_parallel_size", "parallel.sharding"),
        ("parallel.zero_stage", "FSDP2"),
        ("model.load_in_4bit", "precision=fp8"),
        ("model.attention_dropout", "model.config"),
    ],
)
def test_a_key_for_what_we_do_not_do_says_what_to_use(typed, instead):
    error = refusal("train", f"{typed}=1")
    assert instead in error and "did you mean" not in error


@pytest.mark.parametrize("command", ["eval", "sample"])
def test_an_error_blames_no_key_that_was_never_typed(tmp_path, command):
    (tmp_path / "config.json").write_text("{")
    error = refusal(command, tmp_path)
    assert str(tmp_path) in error and "model.init_from" not in error
    assert refusal("train", f"model.init_from={tmp_path}").startswith("model.init_from: ")


class Hub(http.server.BaseHTTPRequestHandler):
    """A hub with one model, which has one file."""

    def do_GET(self, with_body=True):
        file = {"rfilename": "config.json", "path": "config.json", "type": "file", "size": 2, "oid": "b" * 40}
        about = [file] if "/tree/" in self.path else {"id": "lab/model", "sha": "a" * 40, "siblings": [file]}
        body = json.dumps(about).encode() if self.path.startswith("/api/") else b"{}"
        self.send_response(200)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": "a" * 40, "ETag": "b" * 40}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * with_body)

    def do_HEAD(self):
        self.do_GET(with_body=False)

    def log_message(self, *_):
        pass


@pytest.mark.process
def test_files_come_from_the_hub_with_no_progress_bar(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "TQDM_POSITION": "-1",
        }

        def errors_of(code):
            done = subprocess.run([sys.executable, "-c", code], env=own, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stderr

        ours = errors_of("from widthwise._src.trainer import hub; hub.fetched('k', 'lab/model', ['config.json'], '')")
        theirs = errors_of("import huggingface_hub; huggingface_hub.snapshot_download('lab/model')")
        server.shutdown()
    assert "Fetching" in theirs and "Fetching" not in ours
