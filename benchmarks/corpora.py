"""The benchmarks' text: a folder with NAME.jsonl.gz for each domain and watch set."""

import argparse
import json
from pathlib import Path

from cpt.data.documents import Documents
from cpt.data.sources import Source

DOMAINS = ["law", "german", "code", "medical"]
WATCH = ["general", "literature"]
EVAL_CHARS = 1200  # of a document, so that a small sample spans many


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--corpora", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    return parser


def split(corpora: Path, name: str, folder: Path, eval_documents: int) -> dict[str, str]:
    """Writes the leading documents' openings as evaluation text and the other documents as training text."""
    documents = Documents(Source(str(corpora / f"{name}.jsonl.gz")))
    records = [{"text": "".join(document.chunks), "group": document.group} for document in documents]
    openings = [{**record, "text": record["text"][:EVAL_CHARS]} for record in records[:eval_documents]]
    paths = {"path": folder / f"{name}.jsonl", "eval_path": folder / f"{name}.eval.jsonl"}
    for path, part in zip(paths.values(), (records[eval_documents:], openings), strict=True):
        path.write_text("".join(json.dumps(record) + "\n" for record in part))
    return {"name": name, **{key: str(path) for key, path in paths.items()}}


def watch_sets(corpora: Path, folder: Path, eval_documents: int) -> list[dict[str, str]]:
    return [
        {"name": name, "path": split(corpora, name, folder, eval_documents)["eval_path"]} for name in WATCH
    ]
