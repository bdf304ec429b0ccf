"""Hydra takes a third of a second to compose a request, which is more than most tests' own work.

So each choice of our own groups is composed once, and plain values are set on a copy of that. Any other request goes
to Hydra. test_cli.py uses Hydra throughout, and checks that the two ways agree.
"""

import copy
from functools import cache

from widthwise._src.launch.config.compose import compose
from widthwise._src.launch.config.hydra_calls import all_keys
from widthwise._src.launch.config.request import Request, override_values

GROUPS = ("model", "data", "optim", "schedule", "launch")


@cache
def of_groups(groups):
    return compose(Request(groups))


@cache
def parsed(override):
    return override_values((override,))


def is_plain(override):
    key, _, value = override.partition("=")
    may_choose_a_group = key == "optim.algorithm"
    return key in all_keys() and not may_choose_a_group and "$" not in value and "???" not in value


def quick_compose(request):
    groups = tuple(override for override in request.overrides if override.partition("=")[0] in GROUPS)
    others = [override for override in request.overrides if override not in groups]
    if request.config_dir or request.config_name or not all(map(is_plain, others)):
        return compose(request)
    values = copy.deepcopy(of_groups(groups))
    for override in others:
        ((key, value),) = parsed(override).items()
        section, _, leaf = key.rpartition(".")
        (values[section] if section else values)[leaf] = copy.deepcopy(value)
    return values
