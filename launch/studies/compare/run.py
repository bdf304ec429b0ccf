"""`widthwise compare`: arms against a baseline, each tuned, at equal compute, on one validation set, over seeds."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from ....trainer.config import Config, parse
from ....trainer.errors import UserError
from ...config.compose import composed
from ...config.request import Request
from ...config.resolve import requested_with
from ...config.sections import CompareConfig
from ...stored.study_folder import StudyFolder
from ..base.differences import MOST_SEEDS
from ..base.process import detachable
from ..base.rates import at_rate
from ..base.stored_request import ResumedRequest, request_of
from ..base.study import Study, open_study
from ..kinds import Result
from . import arms
from .contest import FIRST_RATES, UNEQUAL, Contest, Row, fingerprint
from .scale import with_size
from .validation import BASELINE, field_of

_MOST_GROWTH = 3  # of the number of seeds, in one repeat of the command


def start(request: Request, *runs: str, arm: list[str] | None = None) -> Result:
    if runs:
        from .finished import compare_finished  # which imports torch

        if arm:
            raise UserError(f"give finished runs or --arm, not both; {runs[0]!r} is no KEY=VALUE, so quote each arm")
        if own := sorted(key for key in request.keys() if key.startswith("compare.")):  # noqa: SIM118
            raise UserError(f"{own[0]} is for arms that are yet to be trained; finished runs are only scored")
        return compare_finished(runs, request.overrides)
    request = composed(request)
    baseline, settings = requested_with(request, "compare", CompareConfig)
    settings = replace(settings, arms=tuple(dict.fromkeys((*settings.arms, *(arm or ())))))
    return run_comparison(arms.configs_of(request, baseline, settings), settings, is_typed=True)


def resume(study: StudyFolder, overrides: tuple[str, ...]) -> Result:
    request = ResumedRequest(study, overrides)
    if "compare.arms" in request.changes:
        raise UserError("other arms are another comparison; type its command")
    common = {section: getattr(request.config, section) for section in ("launch", "wandb", "run")}
    others = {name: replace(parse(Config, one), **common) for name, one in request.stored["arms"]}
    return run_comparison({BASELINE: request.config, **others}, request.section("compare", CompareConfig))


def _widths(configs: Mapping[str, Config], settings: CompareConfig) -> list[int]:
    return sorted(set(settings.widths or [configs[BASELINE].model.width]))


def _dry_run(configs: Mapping[str, Config], settings: CompareConfig) -> Result:
    each = settings.seeds + FIRST_RATES * settings.tune
    planned: list[Row] = [
        {
            "name": name,
            "width": one.model.width,
            "steps": one.train.steps,
            "tokens": arms.tokens_of(one),
            "flops": arms.flops_of(one),
        }
        for width in _widths(configs, settings)
        for name, one in arms.at_width(configs, width, settings.equal).items()
    ]
    flops = each * sum(row["flops"] for row in planned)
    return {"dry_run": True, "planned": planned, "fewest_trials": each * len(planned), "flops": flops}


def _seeds_and_looks(study: Study, settings: CompareConfig, is_typed: bool) -> tuple[int, int]:
    """How many seeds to train, and how many times the answer will then have been looked at with more of them.

    The same command again adds seeds to an answer that was unclear. One that was cut off only goes on.
    """
    saved = study.folder.saved()
    seeds, looks = saved.get("seeds", 0), saved.get("looks", 0)
    result = saved.get("result") or {}
    was_answered = result.get("seeds") == seeds
    wanted = max(seeds, settings.seeds)
    if (
        is_typed
        and was_answered
        and wanted == seeds
        and result["widths"] == sorted(set(settings.widths or result["widths"]))
    ):
        wanted = max(seeds, result["next_seeds"] or 0)
    looks += wanted > seeds and (was_answered or not looks)
    study.folder.update(seeds=wanted, looks=looks)
    return wanted, looks


def _next_seeds(rows: list[Row], seeds: int) -> int | None:
    """How many seeds a repeat of the command trains, if any arm is unclear and differs from the baseline at all."""
    unclear = [row for row in rows if row["verdict"] == "unclear" and not row["is_the_baseline"]]
    wanted = [row["seeds_needed"] or 2 * seeds for row in unclear]
    return max(3, min(max(wanted), _MOST_GROWTH * seeds, MOST_SEEDS)) if wanted and seeds < MOST_SEEDS else None


def _cautions(by_width: dict[int, list[Row]], settings: CompareConfig) -> list[str]:
    cautions = (
        [] if settings.tune else ["No learning rate was tuned, so a difference may only be one of learning rate."]
    )
    for width, rows in by_width.items():
        where = f" at width {width}" if len(by_width) > 1 else ""
        for row in rows:
            if row["trouble"]:
                cautions.append(f"{row['name']} {row['trouble']}{where}.")
            elif not row["bracketed"]:
                cautions.append(f"The best learning rate of {row['name']}{where} is at the edge of those tried.")
    baseline, *others = by_width[max(by_width)]
    for row in others:
        amount = "flops" if settings.equal == "compute" else "tokens"
        ratio = row[amount] / baseline[amount]
        if max(ratio, 1 / ratio) > UNEQUAL:
            why = "sets its own length" if arms.has_own_length(row["name"]) else "takes whole steps"
            cautions.append(f"{row['name']} {why}, and so has {ratio:.2g}x the baseline's {settings.equal}.")
    return cautions


@detachable
def run_comparison(configs: Mapping[str, Config], settings: CompareConfig, is_typed: bool = False) -> Result:
    """`configs` begins with the baseline. `is_typed` is false on a resume, which adds no seeds unasked."""
    widths = _widths(configs, settings)
    planned = _dry_run(configs, settings)  # which also refuses a width that an arm cannot have
    if configs[BASELINE].launch.dry_run:
        return planned
    field = field_of(configs)
    ready = {name: entrant.config for name, entrant in field.entrants.items()}
    compared = {name: at_rate(config) if settings.tune else config for name, config in ready.items()}
    marks = [fingerprint(config, field, name) for name, config in compared.items()]
    identity = {"arms": marks[1:], "compare.tune": settings.tune, "compare.equal": settings.equal}
    stored_arms = [[name, asdict(config)] for name, config in configs.items() if name != BASELINE]
    request = request_of(configs[BASELINE], settings) | {"arms": stored_arms}

    corpus = field.entrants[BASELINE].corpus
    with open_study(
        "compare", compared[BASELINE], settings.dir, identity, settings.nproc, settings.parallel, corpus, request
    ) as study:
        seeds, looks = _seeds_and_looks(study, settings, is_typed)
        study.expect(len(widths) * len(configs) * (seeds + FIRST_RATES * settings.tune))
        # Each arm is a chance of a false answer, and so is each further look.
        questions = (len(configs) - 1) * looks
        by_width = {}
        for width in widths:
            sized = arms.at_width(ready, width, settings.equal)
            study.enter(f"the arms at width {width}")
            by_width[width] = Contest(study, field, sized, f"w{width}-", settings.tune).rows(seeds, questions)

        baseline = by_width[widths[-1]][0]
        rows = with_size(by_width)
        message = None
        if baseline["trouble"]:
            message = f"The baseline {baseline['trouble']}, so there is nothing to compare with."
        result = {
            "baseline": baseline,
            "arms": rows,
            "unit": field.unit,
            "shares": field.shares,
            "equal": settings.equal,
            "tuned": settings.tune,
            "widths": widths,
            "seeds": seeds,
            "next_seeds": None if message else _next_seeds(rows, seeds),
            "cautions": field.cautions + _cautions(by_width, settings),
            "flops": study.flops_spent,
            "message": message,
        }
        return study.conclude(result, "compare.html")
