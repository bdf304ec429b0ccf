"""Rules of the source tree that ruff and import-linter cannot state."""

import ast
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for folder in ("model", "trainer", "launch") for path in (ROOT / folder).rglob("*.py")]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_an_underscore_means_used_in_this_file_alone():
    """Ruff sees `module._name`, but lets a relative import of `_name` pass."""
    assert not [path for path in SOURCES if any(map(is_private, path.relative_to(ROOT).parts))]
    imports = [(path, node) for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))]
    ours = [(path, node) for path, node in imports if isinstance(node, ast.ImportFrom) and node.level]
    assert len(ours) > 500
    assert not [(path, alias.name) for path, node in ours for alias in node.names if is_private(alias.name)]


def test_every_folder_of_code_is_installed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages = set()
    for package, folder in settings["package-dir"].items():
        for path in (ROOT / folder).rglob("*.py"):
            packages.add(".".join([package, *path.parent.relative_to(ROOT / folder).parts]))
    assert packages == set(settings["packages"])
