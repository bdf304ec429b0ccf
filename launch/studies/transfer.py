"""`widthwise transfer`: loss against rate at several sizes, to see whether the best rate stays put."""

import math
from dataclasses import asdict, replace
from typing import Any

from ...model.shape import Shape
from ...trainer.config import Config
from ...trainer.errors import RunError, UserError
from ..config.compose import Request
from ..config.resolve import requested_with
from ..config.sections import TransferConfig
from ..terminal.table import table
from . import _life
from .rates import _why_no_winner, grid, measure_points, rate_curve
from .trials import Study, open_study

_MOST = 9  # learning rates at one size


def _families(shape: Shape, settings: TransferConfig) -> dict[str, dict[str, Shape]]:
    """Each family's first model is its proxy."""
    widths, depths = sorted(settings.widths), sorted(settings.depths)
    narrow = replace(shape, width=widths[0], parametrization="mup", base_depth=None)
    families = {"muP": {f"width {w}": replace(narrow, width=w) for w in widths}}
    if settings.standard:
        families["Standard"] = {f"width {w}": replace(narrow, width=w, parametrization="standard") for w in widths}
    if len(depths) > 1:
        # At the base depth CompleteP is plain muP, so the two families share those trials.
        families["CompleteP"] = {
            f"depth {d}": replace(narrow, depth=d, base_depth=depths[0] if d > depths[0] else None) for d in depths
        }
        families["muP alone"] = {f"depth {d}": replace(narrow, depth=d) for d in depths}
    return families


def _family(
    study: Study, config: Config, shapes: dict[str, Shape], settings: TransferConfig
) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {}
    centre, proxy_lr, seeds = config.optim.lr, None, settings.seeds
    for label, shape in shapes.items():
        kind = "completep" if shape.base_depth else shape.parametrization
        prefix, sized = f"{kind}-w{shape.width}-d{shape.depth}-", replace(config, model=shape)
        if proxy_lr:
            # The grid passes through the proxy's rate, so the loss there is measured and not interpolated.
            centre = proxy_lr * 2 ** round(math.log2(centre / proxy_lr))
        curve = rate_curve(study, prefix, sized, grid(centre, settings.points), _MOST, seeds)
        if curve.best_lr is None or curve.best_loss is None:
            why = _why_no_winner(curve.points, sized, lambda rates: f"optim.lr={rates[1]:.2g}")
            raise RunError(f"there is no best learning rate at {label}, in {study.path}. {why}")
        centre, proxy_lr = curve.best_lr, proxy_lr or curve.best_lr
        (transferred,) = measure_points(study, [(prefix, sized, proxy_lr)], seeds)
        best = min(curve.best_loss, transferred.loss, *(point.loss for point in curve.points))
        drift = math.log2(curve.best_lr / proxy_lr)
        found = {"drift_octaves": drift, "loss_at_proxy_lr": transferred.loss, "loss_lost": transferred.loss - best}
        results[label] = {**asdict(curve), "parameters": shape.parameters, **found}
    return results


def transfer(request: Request) -> dict[str, Any]:
    return run_transfer(*requested_with(request.beneath("experiment=transfer"), "transfer", TransferConfig))


@_life.detachable
def run_transfer(config: Config, settings: TransferConfig) -> dict[str, Any]:
    try:
        families = _families(config.model, settings)
    except ValueError as error:
        raise UserError(f"transfer.widths: {error}") from None
    request = _life.request_of(config, settings)
    with open_study("transfer", config, settings.dir, {}, slots=settings.parallel, request=request) as study:
        study._expect(
            len({shape for shapes in families.values() for shape in shapes.values()}) * settings.points * settings.seeds
        )
        found = {name: _family(study, config, shapes, settings) for name, shapes in families.items()}
        return study.conclude({"families": found}, "transfer.html")


def describe_transfer(result: dict[str, Any]) -> str:
    def known(loss: float | None) -> bool:
        return loss is not None and math.isfinite(loss)

    rows = [
        [
            f"{family}, {label}",
            f"{one['parameters']:,}",
            f"{math.log2(one['best_lr']):.2f}" + ("" if one["bracketed"] else " (edge)"),
            f"{one['drift_octaves']:+.2f}",
            f"{one['best_loss']:.4f}",
            f"{one['loss_at_proxy_lr']:.4f}" if known(one["loss_at_proxy_lr"]) else "diverged",
            f"{one['loss_lost']:.4f}" if known(one["loss_lost"]) else "",
        ]
        for family, members in result["families"].items()
        for label, one in members.items()
    ]
    header = ["", "parameters", "best log2 lr", "drift (log2)", "best loss", "at the proxy's lr", "lost"]
    return f"{table(header, rows)}\n\nPlot  {result['plot']}"
