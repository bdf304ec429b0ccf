"""Serves each path in released.txt as a module that has only its listed names. The code itself is under `_src`."""

import importlib
import re
from dataclasses import dataclass, field
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_LIST = Path(__file__).with_name("released.txt")
_MODULE_LINE = re.compile(r"(?P<path>[\w.]+)(?P<runnable> -m)?(?: -> (?P<home>[\w.]+))?")
_ALIAS_LINE = re.compile(r"  \* (?P<path>[\w.]+)")
_NAME_LINE = re.compile(r"  (?P<name>\w+)(?:\(.*\))?(?: -> (?P<home>[\w.]*)(?::(?P<new_name>\w+))?)?")


@dataclass
class _Listing:
    """One released module."""

    home: str  # the module that holds most of its names
    runnable: bool
    places: dict[str, tuple[str, str]] = field(default_factory=dict)  # each name's module and name today
    aliased: list[str] = field(default_factory=list)  # released modules whose names it has too


def _full_name(home: str) -> str:
    return f"widthwise.{home}" if home.startswith("_retired") else f"widthwise._src.{home}"


@cache
def _listings() -> dict[str, _Listing]:
    listings: dict[str, _Listing] = {}
    for line in _LIST.read_text("utf-8").splitlines():
        if match := _MODULE_LINE.fullmatch(line):
            listing = _Listing(_full_name(match["home"] or match["path"]), bool(match["runnable"]))
            listings[f"widthwise.{match['path']}"] = listing
        elif match := _ALIAS_LINE.fullmatch(line):
            listing.aliased.append(f"widthwise.{match['path']}")
        elif match := _NAME_LINE.fullmatch(line):
            home = _full_name(match["home"]) if match["home"] else listing.home
            listing.places[match["name"]] = (home, match["new_name"] or match["name"])
    for listing in listings.values():
        for path in listing.aliased:
            listing.places = listings[path].places | listing.places
    return listings


def submodule(package: str, name: str) -> ModuleType:
    """A released module as an attribute of its package, so that `widthwise.trainer.errors` needs no import."""
    if name.startswith("_") or f"{package}.{name}" not in _listings():
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


class _Facade(ModuleType):
    """A listed name is imported when it is asked for. Assigning to it reaches the code, as it did in the release."""

    def _owner(self, name: str) -> tuple[ModuleType, str] | None:
        place = _listings()[self.__name__].places.get(name)
        return (importlib.import_module(place[0]), place[1]) if place else None

    def __getattr__(self, name: str) -> Any:
        owner = self._owner(name)
        return getattr(*owner) if owner else submodule(self.__name__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if owner := self._owner(name):
            setattr(*owner, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if owner := self._owner(name):
            delattr(*owner)
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.__all__]


class Finder(MetaPathFinder, Loader):
    """It stands last on `sys.meta_path`, so a path that has a real file in this folder keeps that file."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("widthwise.") or "._" in name or name not in _listings():
            return None
        is_package = any(other.startswith(f"{name}.") for other in _listings())
        return ModuleSpec(name, self, origin=str(_LIST), is_package=is_package)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Facade(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__all__"] = list(_listings()[module.__name__].places)

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        listing = _listings()[name]
        program = f"import runpy; runpy.run_module({listing.home!r}, run_name='__main__', alter_sys=True)"
        return compile(program if listing.runnable else "", str(_LIST), "exec")
