"""The largest value that a user may ask for in each numeric key, far above any real run.

They hold for what is typed or composed, and not for what is stored, so that every run of an earlier release opens.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ...trainer.config import Config
from ...trainer.errors import UserError

WIDTH = 2**17
DEPTH = 2**12
CONTEXT = 2**24  # tokens in a sequence
VOCABULARY = 2**22
BATCH = 2**22  # sequences
STEPS = 10**10
TOKENS = 10**16
RANKS = 2**17
INTERVAL = 2**63  # a count that only says how seldom or how many at most, in which a huge number means "never"
FACTOR = 10**6  # a multiplier
RATE = 10**12  # high enough to make any run diverge at once, as a trial of the guard does
TRIES = 1000  # how many of something a study or a job makes
SAMPLE = 10**6  # tokens that are generated
SECONDS = 10**8
WEIGHT = 10**18  # of a source, which may be given as its size

PARAMETERS = 10**14
BATCH_TOKENS = 2**32
JOBS = 10_000  # of one `train -m`
_LEAST = 1e-40  # in size, of any number but 0
_MOST_ENTRIES = 100_000  # of any list
_MOST_IN_A_STUDY = 100  # entries of a list in a study's section, each of which costs trials
_STUDIES = ("sweep.", "ladder.", "coord_check.", "transfer.", "critical_batch.", "ablate.", "compare.")


class Rows(NamedTuple):
    """For a key that is a list of rows, whose columns mean different things: the limit of each."""

    columns: tuple[float, ...]


def _each(limit: float, keys: str) -> dict[str, float]:
    return dict.fromkeys(keys.split(), limit)


# A limit holds for every number in the key's value. A key whose type bounds it more tightly has 1 or a loose limit.
LIMITS: dict[str, float | Rows] = {
    **_each(WIDTH, "model.width model.base_width model.head_dim model.base_head_dim model.kv_group"),
    **_each(WIDTH, "sweep.width coord_check.widths transfer.widths compare.widths mix.width"),
    **_each(DEPTH, "model.depth model.base_depth model.no_rope_every parallel.checkpointed_blocks"),
    **_each(DEPTH, "sweep.depth transfer.depths"),
    **_each(CONTEXT, "model.seq_len model.max_len model.rope_original_len model.rope_turns"),
    **_each(VOCABULARY, "model.vocab_size model.grown_from data.vocab_size"),
    **_each(BATCH, "train.batch_size train.micro_batch_size ramp.max_batch_size"),
    **_each(BATCH, "sweep.batch_size critical_batch.batch_sizes"),
    **_each(STEPS, "train.steps schedule.warmup schedule.rewarmup profile.steps health.skip_batches noise.window"),
    **_each(STEPS, "sweep.steps mix.steps critical_batch.step critical_batch.steps"),
    **_each(TOKENS, "train.tokens data.max_tokens data.skip_lines"),
    **_each(RANKS, "launch.nodes launch.node_rank parallel.shard_size parallel.context plan.gpus"),
    **_each(RANKS, "sweep.nproc ladder.nproc auto.nproc critical_batch.nproc compare.nproc mix.nproc"),
    **_each(INTERVAL, "seed train.stop_after eval.every eval.sample_every eval.tokens eval.task_limit noise.every"),
    **_each(INTERVAL, "checkpoint.every checkpoint.minutes checkpoint.keep checkpoint.keep_every"),
    **_each(INTERVAL, "log.every log.layers_every health.forget_after health.max_rewinds launch.max_restarts"),
    **_each(INTERVAL, "optim.clip train.until_loss"),
    **_each(FACTOR, "model.z_loss model.init_std model.input_mult model.output_mult model.norm_eps"),
    **_each(FACTOR, "model.rope_factor model.rope_gain train.branch_v_scale train.epochs auto.epochs ramp.multiple"),
    **_each(RATE, "optim.lr sweep.lrs"),
    **_each(FACTOR, "optim.embedding_lr_mult optim.adamw_lr_mult optim.weight_decay optim.eps"),
    **_each(FACTOR, "ablate.sgd_lr_mult ladder.tokens_per_parameter transfer.targets mix.epochs"),
    **_each(FACTOR, "plan.memory_gb plan.tflops plan.write_gb_per_s plan.network_gb_per_s"),
    **_each(TRIES, "sweep.knob_trials coord_check.steps eval.task_shots bench.rounds bench.warmup"),
    **_each(TRIES, "sweep.parallel ladder.parallel auto.parallel transfer.parallel"),
    **_each(TRIES, "critical_batch.parallel ablate.parallel compare.parallel mix.parallel mix.runs"),
    **_each(100, "sweep.points sweep.widen sweep.factor sweep.seeds coord_check.seeds transfer.seeds"),
    **_each(100, "compare.seeds mix.seeds ablate.seeds"),
    **_each(128, "model.mlp_ratio model.attention_ratio"),
    **_each(4096, "launch.nproc launch.threads launch.cpus"),
    **_each(65535, "launch.port launch.grace fp8.history"),
    **_each(SECONDS, "launch.timeout"),
    **_each(WEIGHT, "data.train data.val data.weights data.phases forecast.curve"),
    **_each(1, "data.val_fraction optim.beta1 optim.beta2 optim.muon_momentum schedule.floor schedule.decay_fraction"),
    **_each(1, "health.lr_factor health.clip_factor ramp.lr_exponent critical_batch.lr_exponent plan.mfu"),
    **_each(1, "sweep.tokens_exponent sweep.batch_exponent sweep.width_exponent transfer.decay_exponents"),
    **_each(1, "ladder.tokens_exponent ladder.batch_exponent ladder.width_exponent"),
    "model.rope_base": 10**15,
    "health.patience": STEPS,
    "eval.sample_tokens": SAMPLE,
    "bench.fp8_steps": 10**6,
    "bench.optimizer_parameters": 10**11,
    "check.deadline": 86400,
    "transfer.points": 9,
    "auto.gpu_hours": 10**9,
    "auto.flops": 1e28,
    "auto.minutes": 10**7,
    "auto.parameters": 10**13,
    "train.earlier_batches": Rows((STEPS, BATCH)),
    "ramp.schedule": Rows((TOKENS, BATCH)),
    "ladder.shapes": Rows((WIDTH, DEPTH)),
}
# By the option, or by the command and the option where two commands differ.
OPTION_LIMITS = {
    **_each(STEPS, "--step --from-step --cooldown"),
    **_each(INTERVAL, "--limit --top-k --seed --last --warmup"),
    "--port": 65535,
    "--shots": TRIES,
    "--temperature": FACTOR,
    "sample --tokens": SAMPLE,
    "forecast --tokens": 1e20,
    "--parameters": 1e18,
    "--flops": 1e38,
}
_OF_SOURCES = ("data.train", "data.val")  # a path among their entries may look like a number
_SOURCE_OPTIONS = ("weight", "skip_lines", "max_tokens")


def _shown(number: float) -> str:
    if isinstance(number, int) and number.bit_length() > 1000:  # too long to print
        return "that"
    return f"{number:,.0f}" if 1 <= abs(number) < 1e13 and number % 1 == 0 else f"{number:.4g}"


def require_at_most(what: str, number: float, limit: float) -> None:
    if abs(number) > limit:
        raise UserError(f"{what}: {_shown(number)} is over the limit of {_shown(limit)}")


def _numbers_in(value: Any) -> Iterator[float]:
    """Text counts if it spells a number, since a config takes it as one."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _numbers_in(item)
    elif isinstance(value, int | float):
        yield value
    elif isinstance(value, str):
        with suppress(ValueError):
            yield float(value)


def _limited_parts(key: str, value: Any) -> Iterator[tuple[Any, float]]:
    """Each part of a key's value, with its limit. A value of the wrong form is left for parsing to refuse."""
    limit = LIMITS[key]
    entries = value if isinstance(value, list | tuple) else ()
    if isinstance(limit, Rows):
        for row in entries:
            if isinstance(row, list | tuple):
                yield from zip(row, limit.columns, strict=False)
    elif key in _OF_SOURCES:
        for source in entries:
            if isinstance(source, Mapping):
                yield [source.get(option) for option in _SOURCE_OPTIONS], limit
    else:
        yield value, limit


def require_values_within_limits(values: Mapping[str, Any]) -> None:
    """`values` are by dotted key, and not yet parsed, so that nothing has been computed from them."""
    for key, value in values.items():
        if isinstance(value, list | tuple):
            most = _MOST_IN_A_STUDY if key.startswith(_STUDIES) else _MOST_ENTRIES
            require_at_most(f"the length of {key}", len(value), most)
        if key not in LIMITS:
            continue
        for part, limit in _limited_parts(key, value):
            for number in _numbers_in(part):
                require_at_most(key, number, limit)
                if 0 < abs(number) < _LEAST:
                    raise UserError(f"{key}: {number:g} is not 0, and is under the limit of {_LEAST:g}")


def require_option_within_limit(command: str, option: str, value: Any) -> None:
    limit = OPTION_LIMITS.get(f"{command} {option}") or OPTION_LIMITS.get(option)
    if limit and (command, option) != ("spikes", "--step"):  # which names a column
        for number in _numbers_in(value):
            require_at_most(option, number, limit)


def require_run_within_limits(config: Config) -> None:
    """The limits on what several keys make together."""
    require_at_most("the model's parameters", config.model.parameters, PARAMETERS)
    require_at_most("train.batch_size x model.seq_len", config.batch_tokens, BATCH_TOKENS)
    require_at_most("the run's tokens", config.train.steps * config.batch_tokens, TOKENS)
    require_at_most("launch.nproc x launch.nodes", config.launch.ranks, RANKS)
