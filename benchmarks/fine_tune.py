"""SmolLM2-135M learns to turn a sentence into a record. It prints the figures of docs/evidence.md.

python benchmarks/fine_tune.py FOLDER

The conversations are made up here. The test's cities and goods never occur in training.
"""

import json
import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import widthwise

SOURCE = "HuggingFaceTB/SmolLM2-135M"
CITIES = "Oslo Lima Cairo Perth Quito Turin Osaka Dakar Porto Hanoi Leeds Bern Austin Kyoto Nairobi Riga".split()  # noqa: SIM905
GOODS = "lamps chairs tyres ropes kettles maps drums boots tiles nails spoons mats pumps desks tents bells".split()  # noqa: SIM905
FORMS = (
    "Please send {count} {goods} to {city}.",
    "Our {city} office needs {count} {goods}.",
    "We are out of {goods} in {city}; order {count}.",
)


def conversations(count, words, rng):
    for _ in range(count):
        facts = {"city": rng.choice(CITIES[words]), "goods": rng.choice(GOODS[words]), "count": rng.randint(2, 999)}
        asked, answer = rng.choice(FORMS).format(**facts), json.dumps(facts)
        yield [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def exact_answers(model, tokenizer, test):
    asked = [one[:1] for one in test]
    asked = tokenizer.apply_chat_template(asked, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**asked, max_new_tokens=28, do_sample=False)[:, asked["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(written, skip_special_tokens=True)
    return sum(answer == one[1]["content"] for answer, one in zip(answers, test, strict=True))


def loss_unpacked(model, tokenizer, test):
    losses = []
    for one in test:
        ids = torch.tensor(tokenizer.apply_chat_template(one, return_dict=False))
        start = len(tokenizer.apply_chat_template(one[:1], add_generation_prompt=True, return_dict=False))
        logits = model(ids[None]).logits[0, start - 1 : -1].double()  # in fp32, PyTorch's own sum is off by 1e-5
        losses += F.cross_entropy(logits, ids[start:], reduction="none").tolist()
    return sum(losses) / len(losses)


root, rng = Path(sys.argv[1]).absolute(), random.Random(0)
root.mkdir(parents=True)
train, test = list(conversations(400, slice(12), rng)), list(conversations(40, slice(12, None), rng))
for name, some in (("train", train), ("test", test)):
    (root / f"{name}.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in some))
held_out = f"data.val={root / 'test.jsonl'}"
words = (f"data.train={root / 'train.jsonl'}", held_out, "model.seq_len=256", "train.batch_size=2", "train.epochs=1")
summary = widthwise.train(f"model.init_from={SOURCE}", *words, "launch.nproc=1", f"run.dir={root / 'run'}")
print(f"{summary['step']} steps: validation loss {summary['initial_val_loss']:.3f} to {summary['val_loss']:.4f}")
widthwise.export(root / "run", root / "exported")
tokenizer = transformers.AutoTokenizer.from_pretrained(root / "exported", padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
with torch.no_grad():
    for name in (SOURCE, root / "exported"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ours, theirs = widthwise.eval(name, held_out)["loss"], loss_unpacked(model, tokenizer, test)
        print(f"{name}: {exact_answers(model, tokenizer, test)} of {len(test)} exact")
        print(f"  loss {ours:.7f} packed, and {theirs:.7f} in transformers, one conversation at a time")
print(
    test[0][0]["content"],
    widthwise.sample(root / "run", chat=True, prompt=test[0][0]["content"], temperature=0)["text"],
)
