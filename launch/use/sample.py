"""`widthwise sample`: text from a prompt."""

import math
from typing import Any

from ...trainer import evaluate
from ...trainer.config import Trait, keys_with
from ...trainer.errors import UserError
from ..config.compose import override_values
from ..config.resolve import overridden
from ..stored import find_run, whole_checkpoint
from .loading import ONE_DEVICE, for_inference, load_model, step_of


def sample(
    name: str,
    prompt: str = "",
    tokens: int = 200,
    temperature: float = 0.7,
    top_k: int | None = None,
    seed: int = 0,
    step: int | None = None,
    overrides: tuple[str, ...] = (),
) -> dict[str, Any]:
    if tokens < 1 or not 0 <= temperature < math.inf or (top_k is not None and top_k < 1) or not 0 <= seed < 2**63:
        raise UserError("--tokens and --top-k must be 1 or more, and --temperature and --seed 0 or more")
    folder, changes = find_run(name), override_values(overrides)
    config = overridden(folder.config(), ONE_DEVICE | changes, keys_with(Trait.SAMPLE), "in sample")
    path, tokenizer = whole_checkpoint(folder, step, "--step"), folder.tokenizer()
    model, world = load_model(path, for_inference(config, "precision" in changes))
    given = tokenizer.encode(prompt).tolist()
    options = (tokenizer.vocab_size, seed, world, temperature, top_k, tokenizer.end)
    more = evaluate.generate(model, given or [tokenizer.end], tokens, *options)
    # Decoded together, since some tokenizers drop the space before a text's first word.
    completion = tokenizer.decode(given + more)[len(tokenizer.decode(given)) :]
    found = {"prompt": prompt, "completion": completion, "text": prompt + completion, "tokens": len(more)}
    return {"dir": str(folder.path), "step": step_of(path), **found}
