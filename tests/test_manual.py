"""The manual: its generated pages are current, its links lead somewhere, and the guides' commands work from a wheel."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from widthwise._src.launch.cli.command import Settings
from widthwise._src.launch.cli.table import COMMANDS
from widthwise._src.launch.config.hydra_calls import all_keys

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
GUIDES = sorted((DOCS / "guides").glob("*.md"))
BLOCK = re.compile(r"```(?P<language>\w*)\n(?P<text>.*?)```", re.S)


def test_the_generated_pages_are_what_the_code_gives():
    pages = runpy.run_path(str(DOCS / "generate.py"))["pages"]()
    assert {path: path.read_text() for path in pages} == pages, "run `python docs/generate.py`"
    described = re.findall(r"^\| `([\w.]+)` \| `[^`]*` \| [^ ]", pages[DOCS / "reference/keys.md"], re.M)
    assert set(described) >= set(all_keys())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_and_every_address_in_the_code_leads_somewhere():
    broken = []
    for page in (ROOT / "README.md", *DOCS.rglob("*.md")):
        for link in re.findall(r"\]\((?!http)([^)]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    for folder in ("api", "benchmarks", "conf", "launch", "model", "trainer"):
        for source in (*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.yaml")):
            addresses = re.findall(r"docs/[\w/-]+\.md", source.read_text())
            broken += [(source.name, address) for address in addresses if not (ROOT / address).exists()]
    assert not broken


def test_the_guides_are_short_and_each_has_output_and_a_picture():
    texts = [guide.read_text() for guide in GUIDES]
    assert len(texts) == 7 and sum(len(text.split()) for text in texts) <= 8000
    assert all("```text" in text and "![" in text for text in texts)


# The guides' commands, shrunk.

HERE = {"launch.nproc": 1, "launch.threads": 1, "wandb.mode": "disabled", "precision": "fp32", "eval.tokens": 1024}
SHORT = {"model.width": 32, "model.depth": 1, "model.seq_len": 32, "train.steps": 40, "checkpoint.every": 20}
SMALLER = {
    "train": HERE | SHORT | {"eval.sample_tokens": 5},
    "node": HERE | SHORT,
    "check": HERE | SHORT,
    "sweep": HERE | SHORT | {"sweep.width": 32, "sweep.lrs": "[0.01]", "sweep.widen": 0},
    "compare": HERE | SHORT | {"train.steps": 10, "compare.tune": "false", "compare.seeds": 2},
    "coord-check": HERE | {"coord_check.seeds": 1},
    "ladder": {"ladder.shapes": "[[16,1],[32,1],[48,1]]", "ladder.tokens_per_parameter": "[0.5,1,2]"},
    "critical-batch": {"critical_batch.batch_sizes": "[4,16,64]", "critical_batch.steps": 20},
}
SMALLER_FILES = {
    "mine/big.yaml": {
        "defaults": ["config", {"override model": "tiny"}, {"override experiment": "fast"}, "_self_"],
        "data": {"train": "corpus/", "cache": "cache/"},
    }
}
IN_PLACE_OF = {
    "HuggingFaceTB/SmolLM2-135M": "longer",
    "400": "20",
    "450:520": "25:30",
    "train.steps=900": "train.steps=50",
}
NOT_RUN = ("dashboard",)  # it serves until it is interrupted, and has tests of its own
MAY_HAVE_NO_ANSWER = ("critical-batch",)  # in so few steps
# One process types them all, so that torch is imported once.
TYPIST = """
import json, sys, widthwise
from widthwise.launch.cli import main
assert widthwise.__file__.startswith(sys.argv[1]), widthwise.__file__
for words, codes in json.load(sys.stdin):
    print("$ widthwise", *words, file=sys.stderr, flush=True)
    assert main(words) in codes, words
"""


def commands_in(guide):
    blocks = "".join(block["text"] for block in BLOCK.finditer(guide) if block["language"] == "sh")
    lines = (shlex.split(line, comments=True) for line in blocks.replace("\\\n", " ").splitlines())
    return [words[words.index("widthwise") + 1 :] for words in lines if "widthwise" in words]


def files_in(guide):
    """What the reader is told to save, by its name."""
    return dict(re.findall(r"[Ss]ave (?:this|it) as `([^`]+)`:\n\n```\w+\n(.*?)```", guide, re.S))


def shrunk(words):
    """The command at a tiny size. A dry run costs nothing, and stays as it is."""
    words = [
        re.sub("|".join(f"(?<![\\w.]){re.escape(old)}$" for old in IN_PLACE_OF), lambda old: IN_PLACE_OF[old[0]], word)
        for word in words
    ]
    if "launch.dry_run=true" in words:
        return [*words, "launch=slurm"] if "target" in words else words  # the smaller file has no scheduler
    goes_on = words[0] == "train" and ("target" in words or any(word.startswith("model.init_from") for word in words))
    smaller = HERE if goes_on else SMALLER.get(words[0], {})
    kept = [word for word in words if word.partition("=")[0] not in smaller]
    return [*kept, *(f"{key}={value}" for key, value in smaller.items())]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which a wheel of this tree is installed."""
    scratch = tmp_path_factory.mktemp("wheel")
    for name in ("api", "conf", "launch", "model", "trainer"):
        shutil.copytree(ROOT / name, scratch / "tree" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, scratch / "tree")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", scratch, scratch / "tree"], check=True)
    subprocess.run([*pip, "install", *offline, "--target", scratch / "site", *scratch.glob("*.whl")], check=True)
    return scratch / "site"


@pytest.mark.process
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guides_commands_work_from_a_wheel(guide, installed, tmp_path, text, chats):
    (tmp_path / "corpus").mkdir()
    for name in ("my.txt", "sample.txt", "corpus/text.txt"):
        shutil.copy(text, tmp_path / name)
    shutil.copy(chats, tmp_path / "chats.jsonl")

    def typed(commands, files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content)
        program = [sys.executable, "-c", TYPIST, str(installed)]
        environment = os.environ | {"PYTHONPATH": str(installed)}
        done = subprocess.run(
            program, input=json.dumps(commands), cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-5000:]

    commands = [words for words in commands_in(guide.read_text()) if words[0] not in NOT_RUN]
    files = files_in(guide.read_text())
    assert len(commands) >= 3
    if files.keys() & SMALLER_FILES.keys():  # the file as it is written must be a config too
        takes_it = [words for words in commands if "big" in words and COMMANDS[words[0]].settings is Settings.COMPOSED]
        typed([([*words, "--cfg", "job"], [0]) for words in takes_it], files)
    files |= {name: yaml.safe_dump(SMALLER_FILES[name]) for name in files.keys() & SMALLER_FILES.keys()}
    typed([(shrunk(words), [0, 1] if words[0] in MAY_HAVE_NO_ANSWER else [0]) for words in commands], files)
