"""A benchmark's result, for people."""

from typing import Any

from ...terminal.table import table

_LABELS = {"widthwise": "Widthwise", "eager": "transformers, eager", "compiled": "transformers, compiled"}


def _case_lines(case: dict[str, Any]) -> list[str]:
    shape = case["shape"]
    rows = []
    for name, result in case["contenders"].items():
        speed = result["tokens_per_s"]
        rows.append(
            [
                _LABELS[name],
                f"{speed['median']:,.0f}",
                f"{speed['min']:,.0f} to {speed['max']:,.0f}",
                f"{case['tokens_per_s'] / speed['median']:.2f}x",
                "unknown" if result["mfu"] is None else f"{result['mfu']:.1%}",
                f"{result['flops'] / case['matmul_flops']:.0%}",
                f"{result['peak_memory_bytes'] / 1e9:.2f} GB",
                result["attention"],
            ]
        )
    return [
        f"Width {shape['width']}, depth {shape['depth']}, context {shape['seq_len']:,}, "
        f"vocabulary {shape['vocab_size']:,}, batch {case['batch']['sequences']}, {case['precision']}, "
        f"compile={str(case['compile']).lower()}",
        table(["", "tokens/s", "range", "ours is", "MFU", "of ceiling", "peak memory", "attention"], rows),
        f"Ceiling (one large matrix product): {case['matmul_flops'] / 1e12:,.3f} TFLOP/s",
        f"Checks, health tracking and logging: {case['bookkeeping_share']:.1%} of a step",
        "",
    ]


def describe_bench(result: dict[str, Any]) -> str:
    lines = [line for case in result["cases"] for line in _case_lines(case)]
    if fp8 := result["fp8"]:
        lines.append(
            f"fp8 ({fp8['scaling']}) on the first shape: {fp8['ratio']:.2f}x our bf16's speed, "
            f"validation loss {fp8['loss_gap']:+.2%} after {fp8['steps']} steps"
        )
    if optimizer := result["optimizer"]:
        lines.append(
            f"Clip + check + AdamW on {optimizer['parameters'] / 1e6:.0f}M parameters, as a multiple of "
            f"PyTorch's {optimizer['seconds']['torch']['median'] * 1e3:.1f} ms: "
            f"{optimizer['ratio']:.2f}x when clipping, {optimizer['ratio_keeping_gradients']:.2f}x if that keeps the "
            f"gradients, {optimizer['ratio_under_clip']:.2f}x under the clip"
        )
    versions = ", ".join(f"{name} {number}" for name, number in result["versions"].items())
    return "\n".join([*lines, f"{result['hardware']}; {versions}"])
