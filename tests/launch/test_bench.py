import os

import pytest

from support import tiny, widthwise
from widthwise._src.launch.tools.bench.report import describe_bench


@pytest.mark.process
def test_bench_reports_both_sides_and_a_large_vocabulary_costs_us_less_memory():
    shape = ("model.vocab_size=50304", "model.depth=1", "model.seq_len=256", "train.batch_size=6", "compile=false")
    quick = ("bench.rounds=1", "bench.warmup=1", "bench.compiled_baseline=false", "bench.optimizer_parameters=32000")
    options = [word for word in tiny(*shape, *quick) if not word.startswith(("wandb.", "eval.sample_"))]
    result, shown = widthwise("bench", *options, env=os.environ)
    assert [line.split()[0] for line in shown.splitlines() if "okeniz" not in line] == ["Timing"]  # no library's noise
    ours, eager = result["contenders"]["widthwise"], result["contenders"]["eager"]
    assert result["tokens_per_s"] == ours["tokens_per_s"]["median"] > 0
    assert result["baseline_tokens_per_s"] == eager["tokens_per_s"]["median"] > 0
    all_logits = 6 * 256 * 50304 * 4
    assert ours["peak_memory_bytes"] < all_logits < 0.6 * eager["peak_memory_bytes"]
    assert result["optimizer"]["parameters"] == pytest.approx(32000, rel=0.05)
    assert result["mfu"] is None and "unknown" in describe_bench(result)
