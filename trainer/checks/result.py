"""What a check found, on one rank and on all of them. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..cost.hardware import Place

Status = Literal["passed", "not_checked", "warned", "failed"]
_BY_GRAVITY: tuple[Status, ...] = ("passed", "not_checked", "warned", "failed")
_MOST_PLACES = 4  # that a message lists


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    message: str  # what was found and, unless it passed, what to do
    suspect: str | None = None  # HARDWARE, or the fast path without which the check might pass
    hosts: list[str] = field(default_factory=list)  # where it was found, if that was not everywhere
    fallbacks: list[str] = field(default_factory=list)  # the suspects without which it did pass
    facts: dict[str, Any] = field(default_factory=dict)  # its measurements


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_PLACES} more" if len(names) > _MOST_PLACES else ""
    return ", ".join(names[:_MOST_PLACES]) + more


def of_all_ranks(results: Sequence[Result], places: Sequence[Place], by_node: bool) -> Result:
    """Return the gravest of the ranks' results, with the ranks that had it or, `by_node`, their hosts."""
    status = max((result.status for result in results), key=_BY_GRAVITY.index)
    gravest = next(result for result in results if result.status == status)
    if status == "passed":
        return gravest
    where = [place for result, place in zip(results, places, strict=True) if result.status == status]
    hosts = list(dict.fromkeys(place.host for place in where))
    if status == "not_checked" and len(where) == len(places):
        return gravest
    if by_node:
        who = _listed(hosts)
    elif len(where) == len(places) > 1:
        who = f"all {len(places)} ranks, on {_listed(hosts)}"
    else:
        who = _listed([str(place) for place in where])
    message = gravest.message if gravest.hosts else f"{who}: {gravest.message}"  # it may have named the place itself
    return replace(gravest, message=message, hosts=gravest.hosts or hosts)
