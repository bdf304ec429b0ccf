import gc
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Test files run side by side, with one thread each.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Hundreds of processes start, and each would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Read once, at import. Only the `hub` fixture goes online, and it fills the developer's own model cache.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))


# The slowest first, so that no worker is left with a long file at the end.
SLOW_FILES = ("test_ranks", "test_survival", "test_use", "test_wandb", "test_dashboard", "test_studies", "test_life")


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture in {"hub", "browser"}.intersection(item.fixturenames):
            item.add_marker(fixture)
    order = {name: place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))


def pytest_collection_finish():
    gc.freeze()  # all that the imports have made, which each collection of garbage would search again


MARKS = {"process", "browser", "hub", "compile"}
pythons_started = []


def note_python(event, arguments):
    if event == "subprocess.Popen" and any(str(word) == sys.executable for word in arguments[1]):
        pythons_started.append(arguments[1])


sys.addaudithook(note_python)


@pytest.fixture(autouse=True)
def marked_if_slow(request):
    """Keeps `make quick` quick. A Python that imports torch costs more than ten tests that need none."""
    pythons_started.clear()
    yield
    is_marked = any(mark.name in MARKS for mark in request.node.iter_markers())
    assert is_marked or not pythons_started, "use the fixture in_process, or mark this test with `process`"


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test sees the developer's token shards or W&B login."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for key in [key for key in os.environ if key.startswith("WANDB_")]:
            patch.delenv(key)
        patch.setenv("HOME", str(home))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.delenv("WIDTHWISE_NOTIFY", raising=False)
        (home / "slurm.conf").touch()  # or Slurm's commands would ask the name server where the cluster is
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        yield


@pytest.fixture(autouse=True)
def nothing_checked(isolated):
    """What `check` has measured would change what `plan` says in later tests."""
    shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"]) / "widthwise" / "checks", ignore_errors=True)


@pytest.fixture(scope="session")
def hub():
    """Downloads those files of a model, so that the product finds them in the cache. Skips if it cannot."""

    def download(name, *patterns):
        patterns += ("special_tokens_map.json", "added_tokens.json")
        code = f"import huggingface_hub as h; print(h.snapshot_download({name!r}, allow_patterns={list(patterns)}))"
        online = os.environ | {"HF_HUB_OFFLINE": "0"}
        done = subprocess.run([sys.executable, "-c", code], env=online, capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"{name} cannot be had from the hub: {done.stderr.strip().splitlines()[-1]}")
        return Path(done.stdout.strip())

    return download


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """About 60 kB of a toy language with enough structure to learn."""
    rng = random.Random(0)
    who = ["the miller", "a heron", "my aunt", "the old clock", "every sailor", "one small dog"]
    does = ["watches", "forgets", "paints", "carries", "follows", "mends"]
    where = ["by the river", "at noon", "in the rain", "under a bridge", "again"]
    lines = [" ".join(rng.choice(part) for part in (who, does, who, where)) + ".\n" for _ in range(1500)]
    path = tmp_path_factory.mktemp("text") / "toy.txt"
    path.write_text("".join(lines))
    return path


@pytest.fixture(scope="session")
def documents(tmp_path_factory, text):
    """That text as some 300 documents of uneven length."""
    path = tmp_path_factory.mktemp("documents") / "documents.jsonl"
    path.write_text("\n".join(map(json.dumps, text.read_text().split("again."))))
    return path


@pytest.fixture(scope="session")
def chats(tmp_path_factory, text):
    """300 conversations in that language, of one to three exchanges and 30 to 250 bytes."""
    rng, lines = random.Random(0), text.read_text().splitlines()

    def exchange():
        words = rng.choice(lines).split()[: rng.randint(1, 7)]
        return [{"role": "user", "content": " ".join(words)}, {"role": "assistant", "content": words[-1].upper()}]

    rows = [{"messages": [one for _ in range(rng.randint(1, 3)) for one in exchange()]} for _ in range(300)]
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def in_process(monkeypatch):
    """Every local job of the test, a study's trials included, trains in this process on one rank."""
    from in_process import InProcess
    from widthwise._src.launch.jobs.schedulers import SCHEDULERS

    monkeypatch.setitem(SCHEDULERS, "local", InProcess())
    return SCHEDULERS["local"]


@pytest.fixture(scope="session", autouse=True)
def quick_hydra():
    from quick_hydra import quick_compose
    from widthwise._src.launch.config import compose

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compose, "compose", quick_compose)
        yield


@pytest.fixture
def real_hydra(monkeypatch):
    from quick_hydra import compose

    monkeypatch.setattr("widthwise._src.launch.config.compose.compose", compose)
