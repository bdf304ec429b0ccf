"""Programs written against an earlier release keep working. api/released.txt lists what the releases offered."""

import ast
import dis
import importlib
import inspect
import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from support import new_run

ROOT = Path(__file__).parents[2]
RELEASES = ("594034b", "637194b")


def read_list():
    """Each module's entries, as `name`, `name(parameters)`, `Class.method(parameters)` or `Class.attribute`."""
    modules, runnable, aliases = {}, [], {}
    module = owner = ""
    for line in (ROOT / "api/released.txt").read_text().splitlines():
        line = line.partition(" -> ")[0]
        if line.startswith("    "):
            members = [line.strip()] if "(" in line else line.split()
            modules[module] += [owner + member for member in members]
        elif line.startswith("  * "):
            aliases[module] = line[4:]
        elif line.startswith("  "):
            modules[module].append(line.strip())
            owner = line.strip().partition("(")[0]
        elif line and not line.startswith("#"):
            module = line.removesuffix(" -m")
            modules[module] = []
            runnable += [module] * line.endswith(" -m")
    return {name: own + modules.get(aliases.get(name), []) for name, own in modules.items()}, runnable


LISTED, RUNNABLE = read_list()


def names_in(entries):
    return {entry.partition("(")[0] for entry in entries}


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


def has_attribute(kind, name):
    """On the class, declared there, or assigned by one of its methods."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    code = [
        step for member in filter(inspect.isfunction, members) for step in dis.get_instructions(inspect.unwrap(member))
    ]
    assigned = {step.argval for step in code if step.opname == "STORE_ATTR"}
    declared = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
    return hasattr(kind, name) or name in assigned | declared


def test_the_checks_themselves_see_a_break():
    assert accepts(lambda a, b=1, c=2, *, d=3: None, ["a", "b=", "*", "d="])
    assert not accepts(lambda b, a: None, ["a", "b"]) and not accepts(lambda a: None, ["a", "*more"])
    for broken in (lambda a, b: None, lambda a: None, lambda a, b=1, *, new: None):
        with pytest.raises(TypeError):
            accepts(broken, ["a", "b="])
    assert has_attribute(subprocess.Popen, "returncode") and not has_attribute(subprocess.Popen, "return_code")


@pytest.mark.parametrize("path", LISTED)
def test_a_released_path_has_its_listed_names_with_their_parameters_and_no_others(path):
    module, by_star = importlib.import_module(f"widthwise.{path}"), {}
    exec(f"from widthwise.{path} import *", by_star)
    offered = {name for name, value in by_star.items() if name[0] != "_" and not inspect.ismodule(value)}
    assert offered == {name for name in names_in(LISTED[path]) if "." not in name}
    for entry in LISTED[path]:
        name, is_callable, parameters = entry.removesuffix(")").partition("(")
        name, _, member = name.partition(".")
        found = getattr(module, name)
        if is_callable:
            assert accepts(getattr(found, member) if member else found, parameters.split()), entry
        elif member:
            assert has_attribute(found, member), entry


def defined_in(node):
    """The public names that a module's or a class's own statements define."""
    for statement in node.body:
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names = [statement.name]
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names = [
                part.id
                for target in targets
                for part in getattr(target, "elts", [target])
                if isinstance(part, ast.Name)
            ]
        else:
            continue
        for name in (name for name in names if name[0] != "_"):
            yield name
            if isinstance(statement, ast.ClassDef):
                yield from (f"{name}.{member}" for member in defined_in(statement))


@pytest.mark.parametrize("release", RELEASES)
def test_the_list_has_all_that_a_release_defined(release):
    archive = subprocess.run(["git", "archive", release, "model", "trainer", "launch"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy lacks the project's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        sources = {one.name: files.extractfile(one).read() for one in files if one.name.endswith(".py")}
    paths = {name[:-3].replace("/", ".").removesuffix(".__init__"): source for name, source in sources.items()}
    public = {path: source for path, source in paths.items() if "._" not in path}
    assert len(public) > 100
    for path, source in public.items():
        assert set(defined_in(ast.parse(source))) <= names_in(LISTED[path]), path
        assert (b'__name__ == "__main__"' in source) == (path in RUNNABLE), path


def test_a_facade_serves_the_code_itself_and_passes_on_an_assignment():
    import widthwise
    from widthwise._src.launch.jobs import gpus
    from widthwise.launch.jobs import gpus as facade

    assert facade.claimed is gpus.claimed and widthwise.trainer.errors.UserError is widthwise.UserError
    assert not hasattr(facade, "hardware") and not hasattr(widthwise.trainer, "cost")
    before = gpus.LOCKS
    with mock.patch.object(facade, "LOCKS", "elsewhere"):
        assert gpus.LOCKS == facade.LOCKS == "elsewhere"
    assert before == gpus.LOCKS
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("widthwise.trainer.cost")


def run_module(name, *arguments):
    command = [sys.executable, "-P", "-m", f"widthwise.{name}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def offline_runs(path):
    return list(path.glob("wandb/offline-run-*/*.wandb"))


def does_the_work_of(name, tmp_path, text):
    """Runs the module as the release ran it, and returns whether its work was done."""
    folder = new_run(tmp_path / "run", text, "train.steps=2", "wandb.mode=offline")
    if name == "launch.cli":
        return json.loads(run_module(name, "runs", tmp_path, "--json").stdout)["runs"][0]["name"] == "run"
    if name == "launch.jobs.entry":
        folder = new_run(tmp_path / "queued", text, "train.steps=2")
        return run_module(name, folder.path).returncode == 0 and folder.summary()["status"] == "finished"
    if name == "trainer.rank":
        return run_module(name, folder.path, os.getpid()).returncode == 0 and folder.summary()["status"] == "finished"
    if name == "launch.jobs.agent":
        return "--num_processes" in run_module(name, "--help").stdout
    if name.endswith("account"):
        return run_module(name).returncode == 3  # not logged in
    if name == "launch.studies.record":
        saved = json.loads(next(ROOT.glob("tests/released/v1-runs/runs/sweep-*/study.json")).read_text())
        (tmp_path / "study.json").write_text(json.dumps(saved | {"wandb": saved["wandb"] | {"mode": "offline"}}))
        return run_module(name, tmp_path).returncode == 0 and offline_runs(tmp_path)
    assert re.search("mirror|wandb_figures", name)
    return run_module(name, folder.path).returncode == 0 and offline_runs(folder.path)


@pytest.mark.process
@pytest.mark.parametrize("name", RUNNABLE)
def test_each_module_that_could_be_run_still_does_its_work(name, tmp_path, text):
    assert does_the_work_of(name, tmp_path, text)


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
