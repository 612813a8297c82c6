"""`python -m cpt.demo`: a real run on text that every installation has. Further arguments go to `cpt fit`."""

import json
import pydoc_data.topics
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from cpt.cli import main
from cpt.disk import write_atomically

FOLDER = Path("runs/demo")
PIECE_CHARS = 2000
PIECES = 600  # of a domain, at most


def documentation() -> Iterator[tuple[str, str]]:
    for text in dict.fromkeys(pydoc_data.topics.topics.values()):
        yield "", text


def library() -> Iterator[tuple[str, str]]:
    for package in ("asyncio", "email", "http", "logging"):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            yield package, path.read_text(encoding="utf-8")


def headers() -> Iterator[tuple[str, str]]:
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None
    for part in ("c10/core", "c10/util", "ATen/core"):
        for path in sorted(Path(spec.origin).with_name("include").glob(f"{part}/*.h")):
            yield part, path.read_text(encoding="utf-8")


def write_domain(name: str, files: Iterator[tuple[str, str]]) -> str:
    """Cuts the files into pieces, so that the held-out text comes from many of them."""
    pieces = [
        json.dumps({"text": text[start : start + PIECE_CHARS], "group": group}) + "\n"
        for group, text in files
        for start in range(0, len(text), PIECE_CHARS)
    ]
    path = FOLDER / "domains" / f"{name}.jsonl"
    write_atomically(path, "".join(pieces[:: len(pieces) // PIECES + 1]))
    return str(path)


if __name__ == "__main__":
    sources = {"docs": documentation(), "python": library(), "cpp": headers()}
    config = {
        "model": {"name": "EleutherAI/pythia-14m"},
        "data": {
            "domains": [{"path": write_domain(name, files), "steps": 30} for name, files in sources.items()],
            "seq_len": 128,
            "eval_tokens": 6000,
        },
        "trainer": {"default_root_dir": str(FOLDER), "devices": 1},
    }
    sys.argv[1:1] = ["fit", "--config", json.dumps(config)]
    main()
