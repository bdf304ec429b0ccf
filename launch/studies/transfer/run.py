"""`widthwise transfer`: loss against rate at several sizes and lengths, to see whether the best rate stays put."""

import math
from dataclasses import replace

from ....model.shape import Shape
from ....trainer.config import Config
from ....trainer.errors import UserError
from ...config.request import Request
from ...config.resolve import requested_with
from ...config.sections import TransferConfig
from ...stored.study_folder import StudyFolder
from ..base.process import detachable
from ..base.proxy import corrections
from ..base.stored_request import ResumedRequest, request_of
from ..base.study import Study, open_study
from ..kinds import Result
from . import longer_runs
from .curves import against, on_grid_of, searched_curve


def _families(shape: Shape, settings: TransferConfig) -> dict[str, dict[str, Shape]]:
    """Each family's first model is its proxy."""
    widths, depths = sorted(settings.widths), sorted(settings.depths)
    narrow = replace(shape, width=widths[0], parametrization="mup", base_depth=None)
    families = {"muP": {f"width {w}": replace(narrow, width=w) for w in widths}}
    if settings.standard and len(widths) > 1:
        families["Standard"] = {f"width {w}": replace(narrow, width=w, parametrization="standard") for w in widths}
    if len(depths) > 1:
        # At the base depth CompleteP is plain muP, so the two families share those trials.
        families["CompleteP"] = {
            f"depth {d}": replace(narrow, depth=d, base_depth=depths[0] if d > depths[0] else None) for d in depths
        }
        families["muP alone"] = {f"depth {d}": replace(narrow, depth=d) for d in depths}
    return families


def _family(study: Study, config: Config, shapes: dict[str, Shape], settings: TransferConfig) -> dict[str, Result]:
    """Each shape's curve, against the best learning rate of the first, which is the family's proxy."""
    results = {}
    centre = config.optim.lr  # each search starts at the last shape's best
    proxy = None
    proxy_lr = None
    for label, shape in shapes.items():
        kind = "completep" if shape.base_depth else shape.parametrization
        prefix = f"{kind}-w{shape.width}-d{shape.depth}-"
        sized = replace(config, model=shape)
        proxy = proxy or sized
        # Under AdamW these families show what muP does by itself. Muon's width needs the sweep's correction.
        factor = math.prod(one.factor for one in corrections(proxy, sized)) if config.optim.is_muon else 1.0
        if proxy_lr:  # the grid passes through the advised rate, so the loss there is measured and not interpolated
            centre = on_grid_of(proxy_lr * factor, centre * factor)
        curve = searched_curve(study, prefix, sized, centre, settings, label)
        assert curve.best_lr is not None
        centre = curve.best_lr / factor
        proxy_lr = proxy_lr or curve.best_lr
        results[label] = against(study, prefix, sized, curve, proxy_lr * factor, settings.seeds)
    return results


def start(request: Request) -> Result:
    return run_transfer(*requested_with(request.beneath("experiment=transfer"), "transfer", TransferConfig))


def resume(study: StudyFolder, overrides: tuple[str, ...]) -> Result:
    request = ResumedRequest(study, overrides)
    return run_transfer(request.config, request.section("transfer", TransferConfig))


@detachable
def run_transfer(config: Config, settings: TransferConfig) -> Result:
    try:
        families = _families(config.model, settings)
        proxy = replace(config, model=next(iter(families["muP"].values())))
        targets = longer_runs.targets_of(proxy, settings, 0)
    except ValueError as error:
        raise UserError(f"transfer.widths: {error}") from None
    shapes = {shape for family in families.values() for shape in family.values()}
    if len(shapes) + len(targets) < 2:
        raise UserError("one model has nothing to transfer to; give more transfer.widths, or transfer.targets")
    request = request_of(config, settings)
    with open_study("transfer", config, settings.dir, {}, slots=settings.parallel, request=request) as study:
        study.expect((len(shapes) + len(targets) * len(settings.decay_exponents)) * settings.points * settings.seeds)
        curves = {name: _family(study, config, shapes, settings) for name, shapes in families.items()}
        proxy_lr = next(iter(curves["muP"].values()))["best_lr"]
        curves |= longer_runs.longer_runs(study, proxy, proxy_lr, settings)
        exponents = longer_runs.fitted_exponents(curves.get("Longer runs", {}), proxy_lr)
        return study.conclude({"families": curves, "exponents": exponents}, "transfer.html")
