"""The run's collectives, with payloads whose results are known exactly: by node, by pair, and all together."""

import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..cost import hardware
from ..cost.hardware import Place
from ..fallback import SHARP
from ..parallel.world import all_gather_flat, reduce_scatter_flat
from .bench import Bench
from .result import Result

_GPU_ELEMENTS, _CPU_ELEMENTS = (2**24, 2**27), (2**19, 2**21)  # the bounds on a payload, which is a block's weights
_REPEATS = 3
_PERIOD = 31  # of a payload's values; a prime, so that no part of it is like another
_SLOW_GPU, _SLOW_CPU = 0.7, 0.25  # shares of the best group's rate
_SLOW_OF_ASSUMED = 0.4  # of the rate that `plan` assumes before any is measured
_LEAST_CPU_RATE = 20e6  # bytes a second; a sixth of gigabit Ethernet


class _Group(NamedTuple):
    kind: str  # "node", "pair" or "all"
    ranks: list[int]
    members: list[str]  # its nodes' names or, on a single node, its ranks'

    def __str__(self) -> str:
        return "all ranks" if self.kind == "all" else " and ".join(self.members)


def _rounds(places: list[Place], nodes: int, short: bool) -> list[list[_Group]]:
    """Return the groups to try. Those of one round share no rank, and run at once."""
    everyone = list(range(len(places)))
    per_node = len(places) // nodes
    if nodes > 1:
        units = {f"node {n} ({places[n * per_node].host})": everyone[n * per_node :][:per_node] for n in range(nodes)}
    else:
        units = {str(place): [place.rank] for place in places}
    names = list(units)

    def pair(first: int) -> _Group:
        members = [names[first], names[(first + 1) % len(names)]]
        return _Group("pair", sorted(rank for name in members for rank in units[name]), members)

    rounds = []
    if nodes > 1 and per_node > 1 and not short:
        rounds.append([_Group("node", ranks, [name]) for name, ranks in units.items()])
    if len(names) > 2 and not short:  # around a ring, so that each is in two pairs
        last = len(names) - 1
        rounds += [[pair(first) for first in range(start, last, 2)] for start in (0, 1)]
        rounds.append([pair(last)])
    return [*rounds, [_Group("all", everyone, names)]]


def _payload(rank: int, start: int, count: int, device: torch.device) -> Tensor:
    """Return `count` small whole numbers, from that position of what that rank sends."""
    return ((torch.arange(start, start + count, device=device, dtype=torch.int32) + 7 * rank) % _PERIOD).float()


def _operations(
    bench: Bench, group: Any, ranks: list[int], elements: int
) -> dict[str, tuple[Callable[[], Tensor], Tensor, int]]:
    """Return each collective, its right result, and the bytes that it takes over a link."""
    config, device, own = bench.config, bench.device, bench.peers.rank
    part = elements // len(ranks)
    whole = part * len(ranks)
    start = ranks.index(own) * part
    sent = _payload(own, 0, whole, device)
    weights = sent[:part].to(bench.dtype)
    period = sum(_payload(rank, 0, _PERIOD, device) for rank in ranks)
    total = period.repeat(whole // _PERIOD + 1)[:whole]  # type: ignore[union-attr]
    crossing = whole - part  # elements

    def all_gather() -> Tensor:
        result = weights.new_empty(whole)
        all_gather_flat(result, weights, group=group)
        return result

    def reduce_scatter() -> Tensor:
        result = sent.new_empty(part)
        reduce_scatter_flat(result, sent, group=group)
        return result

    def all_reduce() -> Tensor:
        result = sent.clone()
        dist.all_reduce(result, group=group)
        return result

    def all_to_all() -> Tensor:
        result = torch.empty_like(sent)
        dist.all_to_all_single(result, sent, group=group)
        return result

    gathered = torch.cat([_payload(rank, 0, part, device) for rank in ranks]).to(bench.dtype)
    operations = {
        "all-gather": (all_gather, gathered, crossing * weights.element_size()),
        "reduce-scatter": (reduce_scatter, total[start : start + part], 4 * crossing),
        "all-reduce": (all_reduce, total, 8 * crossing),
    }
    if config.optim.is_muon or config.context_ranks > 1:
        operations["all-to-all"] = (
            all_to_all,
            torch.cat([_payload(rank, start, part, device) for rank in ranks]),
            4 * crossing,
        )
    return operations


def _measure(bench: Bench, group: _Group, process_group: Any) -> dict[str, Any]:
    """Return the names of the collectives that gave a wrong result, and the rate of FSDP2's two."""
    fewest, most = _GPU_ELEMENTS if bench.on_gpu else _CPU_ELEMENTS
    elements = min(max(bench.config.model.block_matmul_parameters, fewest), most)
    wrong, moved, seconds = set(), 0, 0.0
    for name, (operation, expected, size) in _operations(bench, process_group, group.ranks, elements).items():
        times = []
        with bench.testing(f"the {name} of {group}", SHARP if bench.on_gpu else None):
            for _ in range(1 + _REPEATS):  # the first also makes the connections
                bench.synchronize()
                began = time.perf_counter()
                result = operation()
                bench.synchronize()
                times.append(time.perf_counter() - began)
                if not torch.equal(result, expected):
                    wrong.add(name)
        if name in ("all-gather", "reduce-scatter"):
            moved += size
            seconds += min(times[1:])
    return {"wrong": sorted(wrong), "rate": moved / seconds}


def _in_every_bad_group(bad: list[_Group], groups: list[_Group]) -> str | None:
    """Return the node or rank whose pairs are all bad, if it is in every pair that is."""
    pairs = [group for group in groups if group.kind == "pair"]
    bad_pairs = [group for group in bad if group.kind == "pair"]
    for member in bad_pairs[0].members if bad_pairs else ():
        if [group for group in pairs if member in group.members] == bad_pairs:
            return member
    return None


def transport_in(log: str) -> str | None:
    """Return the network that NCCL's log says that it uses between nodes."""
    found = re.search(r"NCCL INFO Using network (.+)", log)
    return found[1].strip() if found else None


def _of_speed(bench: Bench, rates: list[tuple[_Group, float]]) -> str | None:
    """Return what is slow, or None if nothing is."""
    launch = bench.config.launch
    groups = [group for group, _ in rates]
    for kind in ("node", "pair"):
        of_kind = [(group, rate) for group, rate in rates if group.kind == kind]
        best = max((rate for _, rate in of_kind), default=0)
        slow = [(group, rate) for group, rate in of_kind if rate < (_SLOW_GPU if bench.on_gpu else _SLOW_CPU) * best]
        # One slow pair alone may only span two switches. A node whose pairs are all slow has a bad link of its own.
        culprit = str(slow[0][0]) if slow and kind == "node" else _in_every_bad_group([one for one, _ in slow], groups)
        if culprit:
            return f"{culprit} has a slow link: {slow[0][1] / 1e9:.3g} GB/s, where others reach {best / 1e9:.3g}"

    everyone, rate = rates[-1]
    least = _LEAST_CPU_RATE
    if bench.on_gpu:
        card = hardware.installed_card(bench.local_rank)
        least = _SLOW_OF_ASSUMED * (card.link if launch.nodes == 1 else min(card.link, card.network))
    if rate < least:
        between = " and ".join(everyone.members) if len(everyone.members) == 2 else "the ranks"
        return (
            f"the link between {between} is slow: {rate / 1e9:.3g} GB/s, where {least / 1e9:.3g} is the least expected"
        )
    return None


def _host_in(name: str, places: list[Place]) -> list[str]:
    return [place.host for place in places if name.endswith(f"{place.host})")][:1]


def collectives(bench: Bench) -> Result:
    launch = bench.config.launch
    places = [Place(*place) for place in bench.peers.gather(bench.place)]
    rounds = _rounds(places, launch.nodes, bench.short)

    with tempfile.NamedTemporaryFile(prefix="widthwise-nccl-") as log:
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=log.name)
        with bench.testing("connecting the ranks", SHARP if bench.on_gpu else None):
            bench.join()
        findings = []  # for each round: its group, and what this rank measured in it
        for groups in rounds:
            with bench.testing("connecting the ranks", SHARP if bench.on_gpu else None):
                made = [None if group.kind == "all" else dist.new_group(group.ranks) for group in groups]
            own = [
                _measure(bench, group, one)
                for group, one in zip(groups, made, strict=True)
                if bench.peers.rank in group.ranks
            ]
            everyone = bench.peers.gather(own[0] if own else None)
            findings += [(group, [everyone[rank] for rank in group.ranks]) for group in groups]
        transports = bench.peers.gather(transport_in(Path(log.name).read_text(errors="replace")))

    # A rank's time includes its wait for the others to come, so the last to come has the true one.
    rates = [(group, max(one["rate"] for one in found)) for group, found in findings]
    within_nodes = [rate for group, rate in rates if group.kind == "node"]
    facts: dict[str, Any] = {"link": rates[-1][1], "transport": transports[0]}
    if launch.nodes > 1:
        facts |= {"link": statistics.median(within_nodes) if within_nodes else None, "network": rates[-1][1]}
    all_hosts = list(dict.fromkeys(place.host for place in places))

    def named_by_itself(result: Result, name: str | None = None) -> Result:
        return replace(result, hosts=(name and _host_in(name, places)) or all_hosts)

    if bad := [(group, found) for group, found in findings if any(one["wrong"] for one in found)]:
        group, found = bad[0]
        receivers = [places[rank] for rank, one in zip(group.ranks, found, strict=True) if one["wrong"]]
        names = sorted({name for one in found for name in one["wrong"]})
        culprit = _in_every_bad_group([group for group, _ in bad], [group for group, _ in findings])
        culprit = culprit or (str(receivers[0]) if len(receivers) == 1 else None)
        where = f"Suspect the memory or the link of {culprit}" if culprit else "Suspect the network or NCCL"
        message = f"the {' and the '.join(names)} of {group} gave wrong values. {where}"
        return named_by_itself(bench.result("failed", message, SHARP if bench.on_gpu else None, **facts), culprit)
    speed = f"{rates[-1][1] / 1e9:.3g} GB/s"
    if launch.nodes > 1 and "Socket" in transports:
        message = (
            f"NCCL on {places[transports.index('Socket')].host} uses TCP between nodes, at {speed}. "
            "If the cluster has InfiniBand or EFA, install its libraries or its NCCL plugin"
        )
        return named_by_itself(bench.result("warned", message, **facts))
    if slow := _of_speed(bench, rates):
        return named_by_itself(
            bench.result("warned", f"{slow}. Have its cable, card and switch port looked at", **facts)
        )

    message = f"exact in {len(findings)} group{'s' if len(findings) > 1 else ''}, at {speed} over all ranks"
    if bench.on_gpu and launch.nodes > 1:
        message += f", by {transports[0]}" if transports[0] else "; NCCL's log does not say by which transport"
    return bench.result("passed", message, **facts)
