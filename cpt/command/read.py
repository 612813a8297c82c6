"""`cpt read`. It must not import torch."""

import argparse
import json
import re
import sys
from typing import get_args

from cpt.data.datasets import open_documents
from cpt.data.documents import skipped_note
from cpt.data.sources import Format, Source, Unit

LINE_BREAK = re.compile("[\x85\u2028\u2029]")  # JSON allows these unescaped, but line readers split at them


def main() -> None:
    parser = argparse.ArgumentParser("cpt read", description="Prints one JSON object for each document.")
    parser.add_argument("path", help="a file, a folder, a glob, or a data set on the hub")
    parser.add_argument("--text_field", help="the field that holds a record's text")
    parser.add_argument("--format", choices=get_args(Format), help="default: by each file's ending")
    parser.add_argument("--unit", choices=get_args(Unit), default=Source.unit, help="a text file's documents")
    for key in ("subset", "split", "revision"):
        parser.add_argument(f"--{key}", help="of a data set")
    parser.add_argument("--max_documents", type=int, help="read only the first so many")
    parser.add_argument("--encoding", default=Source.encoding, help="default: %(default)s")
    documents = open_documents(Source(**vars(parser.parse_args(sys.argv[2:]))))
    write = sys.stdout.buffer.write
    for document in documents:
        write(b'{"text": "')
        for chunk in document.chunks:  # a huge file is never in memory whole
            write(json.dumps(chunk, ensure_ascii=bool(LINE_BREAK.search(chunk)))[1:-1].encode())
        write(b'"}\n')
    if note := skipped_note(documents.source.path, documents.empty_records, documents.skipped_files):
        print(note, file=sys.stderr)
