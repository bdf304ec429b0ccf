"""Hydra takes a third of a second to compose a request, which is more than most tests' own work.

So each choice of our own groups is composed once, and plain values are set on a copy of that. Any other request goes
to Hydra. test_cli.py uses Hydra throughout, and checks that the two ways agree.
"""

import copy
from functools import cache

from omegaconf import OmegaConf

from widthwise._src.launch.config.hydra_calls import all_keys, hydra_config
from widthwise._src.launch.config.request import Request, parse_override

GROUPS = ("model", "data", "optim", "schedule", "launch")


@cache
def of_groups(groups):
    return hydra_config(Request(groups))


def quick_hydra_config(request):
    keys = [override.partition("=")[0] for override in request.overrides]
    plain = set(all_keys()) - {"optim.algorithm"}  # which may choose a group
    if request.config_dir or request.config_name or not set(keys) <= {*GROUPS, *plain}:
        return hydra_config(request)
    groups = tuple(override for key, override in zip(keys, request.overrides, strict=True) if key in GROUPS)
    config = copy.deepcopy(of_groups(groups))
    for parsed in map(parse_override, request.overrides):
        if parsed.key_or_group in plain:
            OmegaConf.update(config, parsed.key_or_group, parsed.value(), merge=True)
    return config
