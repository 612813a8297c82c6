"""`cpt read`. It must not import torch."""

import argparse
import json
import re
import sys
from typing import get_args

from cpt.data.documents import Documents, skipped_note
from cpt.data.sources import Format, Source, Split

LINE_BREAK = re.compile("[\x85\u2028\u2029]")  # JSON allows these unescaped, but line readers split at them


def main() -> None:
    parser = argparse.ArgumentParser("cpt read", description="Prints one JSON object for each document.")
    parser.add_argument("path", help="a file, a folder or a glob")
    parser.add_argument("--text_field", help="the field that holds a record's text")
    parser.add_argument("--format", choices=get_args(Format), help="default: by each file's ending")
    parser.add_argument(
        "--split", choices=get_args(Split), default=Source.split, help="a text file's documents"
    )
    parser.add_argument("--encoding", default=Source.encoding, help="default: %(default)s")
    documents = Documents(Source(**vars(parser.parse_args(sys.argv[2:]))))
    write = sys.stdout.buffer.write
    for document in documents:
        write(b'{"text": "')
        for chunk in document.chunks:  # a huge file is never in memory whole
            write(json.dumps(chunk, ensure_ascii=bool(LINE_BREAK.search(chunk)))[1:-1].encode())
        write(b'"}\n')
    if note := skipped_note(documents.source.path, documents.empty_records, documents.listing.skipped):
        print(note, file=sys.stderr)
