"""Programs written against an earlier release keep working.

v1-names.txt lists that release's modules, with `-m` after those that could be run, and under each its public names.
A parameter that ends in `=` had a default, and those after `*` were given by keyword.
"""

import importlib
import inspect
import operator
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import new_run


def released():
    modules = {}
    for line in Path(__file__).with_name("v1-names.txt").read_text().splitlines():
        if line.startswith(" "):
            modules[next(reversed(modules))].append(line.strip())
        else:
            modules[line] = []
    return modules


def accepts(function, listed):
    """Whether every call that was valid still is, and gives each argument to the same parameter."""
    signature, positional, keywords = inspect.signature(function), [], []
    for word in listed:
        (keywords if keywords or word.startswith("*") else positional).append(word)
    names = [word.rstrip("=") for word in positional]
    by_keyword = {word.rstrip("="): None for word in keywords if not word.startswith("*")}
    required = {word: None for word in listed if not word.startswith("*") and not word.endswith("=")}
    bound = signature.bind(*names, **by_keyword)
    signature.bind(**required)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    return (
        all(bound.arguments.get(name) == name for name in names)
        and (inspect.Parameter.VAR_KEYWORD in kinds or not any(word.startswith("**") for word in listed))
        and (inspect.Parameter.VAR_POSITIONAL in kinds or not any(word[1:2].isalpha() for word in keywords[:1]))
    )


def test_the_check_itself_sees_a_broken_signature():
    assert accepts(lambda a, b=1, c=2, *, d=3: None, ["a", "b=", "*", "d="])
    assert not accepts(lambda b, a: None, ["a", "b"]) and not accepts(lambda a: None, ["a", "*more"])
    for broken in (lambda a, b: None, lambda a: None, lambda a, b=1, *, new: None):
        with pytest.raises(TypeError):
            accepts(broken, ["a", "b="])


@pytest.mark.parametrize("listed", released())
def test_each_name_is_at_its_released_path_and_takes_its_released_parameters(listed):
    module = importlib.import_module(f"widthwise.{listed.removesuffix(' -m')}")
    by_star = {}
    exec(f"from widthwise.{listed.removesuffix(' -m')} import *", by_star)
    for entry in released()[listed]:
        name, callable_, parameters = entry.removesuffix(")").partition("(")
        found = operator.attrgetter(name)(module)
        assert name.partition(".")[0] in by_star, entry
        assert not callable_ or accepts(found, parameters.split()), entry


def run_module(name, *arguments):
    command = [sys.executable, "-P", "-m", f"widthwise.{name}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300)


def test_the_command_in_a_queued_slurm_script_still_trains(tmp_path, text):
    folder = new_run(tmp_path / "run", text, "train.steps=2")
    assert run_module("launch.jobs.entry", folder.path).returncode == 0 and folder.summary()["status"] == "finished"


@pytest.mark.parametrize("name", [name.removesuffix(" -m") for name in released() if name.endswith(" -m")])
def test_each_module_that_could_be_run_still_starts_its_program(name):
    """With no arguments, each says what it lacks."""
    done = run_module(name)
    not_logged_in = name.endswith("account") and done.returncode == 3
    assert not_logged_in or (done.returncode and ("usage:" in done.stderr or "sys.argv[1]" in done.stderr))


def test_released_functions_that_the_product_no_longer_calls_still_work(tmp_path):
    from widthwise.trainer import checkpoint
    from widthwise.trainer.tracking import wandb_client
    from widthwise.trainer.world import World

    path, tensors = Path(__file__).parent / "v1/run/checkpoints/step-00000006", {"model/norm.weight": torch.zeros(4)}
    checkpoint.load(path, tensors)
    assert tensors["model/norm.weight"].tolist() == pytest.approx([1] * 4, abs=0.1)
    assert checkpoint.damage(path, World()) is None and checkpoint.read_state(path)["progress"]["step"] == 6
    record = b"crc!" + bytes([3, 0, 1]) + b"abc"
    (log := tmp_path / "run.wandb").write_bytes(b"header!" + record + record[:-1])
    wandb_client.mend(log)
    assert log.read_bytes() == b"header!" + record
