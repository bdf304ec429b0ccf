"""Whether llama.cpp reads an export's text into the same tokens, and writes the same greedy continuation.

python benchmarks/llama_cpp.py LLAMA_CPP_SOURCE LLAMA_CPP_PROGRAMS EXPORT [PRE_TOKENIZER]

The converter needs sentencepiece. PRE_TOKENIZER is for one that it does not recognize; see docs/reference/models.md.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

import widthwise

source, programs, export = (Path(word).absolute() for word in sys.argv[1:4])
TEXT, PROMPT = "def f(x):\n\treturn x**2  # Zoë's 1234 日本!\n\n", "def read(self"


def output(*command, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", **options
    )
    if done.returncode:
        sys.exit(done.stderr[-1500:])
    return done.stdout


naming = f"import conversion; conversion.TextModel.get_vocab_base_pre = lambda *_: {sys.argv[-1]!r}; "
with tempfile.TemporaryDirectory() as scratch:
    model = Path(scratch, "model.gguf")
    code = f"import convert_hf_to_gguf as c; {naming if len(sys.argv) > 4 else ''}c.main()"
    output(sys.executable, "-c", code, export, "--outfile", model, "--outtype", "f32", cwd=source)
    ids = json.loads(output(programs / "llama-tokenize", "-m", model, "-p", TEXT, "--ids", "--log-disable"))
    greedy = (
        "-n",
        "24",
        "--temp",
        "0",
        "-no-cnv",
        "--no-display-prompt",
        "-t",
        "1",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
    )
    theirs = output(programs / "llama-completion", "-m", model, "-p", PROMPT, *greedy).replace(" [end of text]", "")
ours = widthwise.sample(export, prompt=PROMPT, tokens=24, temperature=0)["completion"]
print(f"The same tokens: {ids == transformers.AutoTokenizer.from_pretrained(export)(TEXT).input_ids}")
print(f"The same continuation: {theirs.rstrip() == ours.rstrip()}\n{ours!r}\n{theirs!r}")
