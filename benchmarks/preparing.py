"""Tokenizing a large corpus against the tokenizer's own rate, and how soon the light commands answer."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

import cpt
from benchmarks import corpora
from benchmarks.processes import measure
from cpt.data.documents import Documents
from cpt.data.module import Domains
from cpt.data.sources import Source
from cpt.lm.pretrained import Pretrained

SMALL_MEGABYTES, BATCH = 50, 1000
CPT = [sys.executable, "-m", "cpt"]


def write_corpus(texts: list[str], megabytes: int, path: Path) -> int:
    """Numbered copies of the texts. Gives their characters."""
    chars = 0
    with path.open("w") as stream:
        for number, text in enumerate(itertools.cycle(texts)):
            stream.write(json.dumps({"text": f"{number} {text}"}, ensure_ascii=False) + "\n")
            if (chars := chars + len(text)) >= megabytes * 10**6:
                break
    return chars


def tokenizers_rate(model: str, texts: list[str]) -> float:
    """Characters a second, from text in memory to encodings that nothing reads."""
    backend, started = (
        transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer,
        time.perf_counter(),
    )
    for first in range(0, len(texts), BATCH):
        backend.encode_batch_fast(texts[first : first + BATCH])
    return sum(map(len, texts)) / (time.perf_counter() - started)


def first_line_seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen([*CPT, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None and process.stdout.readline()
        return time.perf_counter() - started


def main() -> None:
    parser = corpora.arguments(__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    cpt.keep_freed_memory()  # as the command has it
    sources = (Source(str(path)) for path in sorted(options.corpora.glob("*.jsonl.gz")))
    texts = ["".join(document.chunks) for source in sources for document in Documents(source)]
    rate = tokenizers_rate(options.model, texts * 2)
    for megabytes in (SMALL_MEGABYTES, options.megabytes):
        with tempfile.TemporaryDirectory() as temporary:
            path, cache = Path(temporary, "text.jsonl"), Path(temporary, "cache")
            chars = write_corpus(texts, megabytes, path)
            settings = [
                f"--model.name={options.model}",
                f"--data.domains=[{path}]",
                f"--data.cache_dir={cache}",
            ]
            first, again = (measure([*CPT, "plan", *settings], path.parent) for _ in range(2))
            pretrained = Pretrained(options.model)
            pretrained.tokenizer.encode(["It is loaded before the clock starts."])
            started = time.perf_counter()
            Domains([str(path)], cache_dir=str(cache)).prepare(pretrained, False)
            cached = time.perf_counter() - started
            share = chars / (first.seconds - again.seconds + cached) / rate
            print(f"{megabytes} MB: {share:.0%} of the tokenizer's {rate / 1e6:.1f} MB/s")
            print(f"  peak memory: {first.peak_megabytes:.0f} MB")
            print(f"  cached: {cached:.2f} s of the {again.seconds:.1f} that `cpt plan` takes")
            for arguments in (["--help"], ["read", str(path)]):
                print(f"  cpt {arguments[0]}: {first_line_seconds(arguments):.2f} s to the first line")


if __name__ == "__main__":
    main()
