"""Files as users save them, through `cpt read`."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpt.data.documents import Documents
from cpt.data.sources import Source

TEXTS = ["007", "NA", "2020-01-01", 'Two\nlines, "quoted"; and\ttabbed', "Größe\u2028 🙂", "=1+1"]
LINES = "".join(
    json.dumps({"text": text, f"extra{n}": n}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS)
)


def table(delimiter, header="text"):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([["id", header], *enumerate(TEXTS)])
    return stream.getvalue().encode()


def parquet():
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": [*TEXTS, None]}), stream)
    return stream.getvalue()


SAME = {
    "a[1].jsonl": LINES.encode(),
    "windows.jsonl": b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n\r\n").encode().rstrip(),
    "empties.jsonl": b'{"text": ""}\n{"text": null}\n' + LINES.encode(),
    "lines.json": LINES.encode(),
    "array.json": json.dumps([{"Text": text} for text in TEXTS], indent=2).encode(),
    "only_field.jsonl": "".join(json.dumps({"id": 1, "body": text}) + "\n" for text in TEXTS).encode(),
    "a.JSONL.GZ": gzip.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv": table(","),
    "european.csv": b"\xef\xbb\xbf" + table(";", " TEXT"),
    "a.tsv": table("\t"),
    "a.parquet": parquet(),
}
REFUSED = {
    "cut.jsonl": (LINES.encode()[:-9], ["line 6", "cut short"]),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], ["cut short"]),
    "latin.txt": ("one\ntwö\n".encode("cp1252"), ["line 2", "`encoding`"]),
    "wide.txt": ("text".encode("utf-16"), ["`encoding`"]),
    "two_fields.jsonl": (b'{"question": "a", "answer": "b"}\n', ["`text_field`", "'question'"]),
    "lacking.jsonl": (b'{"text": "a"}\n{"body": "b"}\n', ["line 2", "'text'"]),
    "list.jsonl": (b'{"text": ["a"]}\n', ["line 1", "list"]),
    "surrogate.jsonl": (b'{"text": "a\\ud800"}\n', ["line 1", "surrogate"]),
    "ragged.csv": (b"text\na, b\n", ["line 2", "quotes"]),
    "pointer.jsonl": (b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
    "empty.txt": (b" \n", ["no documents"]),
    "broken.parquet": (b"PAR1 and no more", ["damaged"]),
}


def texts_in(finished):
    assert finished.code == 0, finished.err
    return [json.loads(line)["text"] for line in finished.out.splitlines()]


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_documents(project, name):
    (project.folder / name).write_bytes(SAME[name])
    assert texts_in(project.cpt("read", name)) == TEXTS


@pytest.mark.parametrize("name", REFUSED)
def test_a_broken_file_is_named_with_its_cause(project, name):
    content, words = REFUSED[name]
    (project.folder / name).write_bytes(content)
    project.cpt("read", name).refuses(name, *words)


def test_folders_globs_and_groups(project):
    files = {
        "b/x.txt": b"one\r\n\r\ntwo\r\n",
        "a/deep/y.md": b"three",
        ".git/z.txt": b"no",
        "logo.png": b"\0PNG",
    }
    for name, content in files.items():
        (project.folder / "notes" / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / "notes" / name).write_bytes(content)
    finished = project.cpt("read", "notes")
    assert texts_in(finished) == ["three", "one\n\ntwo\n"] and "2 hidden or binary files" in finished.err
    assert texts_in(project.cpt("read", "notes/**/*.txt", "--unit", "paragraph")) == ["one", "two"]
    assert [document.group for document in Documents(Source(str(project.folder / "notes")))] == ["a", "b"]


def test_settings_mend_what_is_ambiguous(project):
    (project.folder / "a.jsonl").write_bytes('{"question": "ö", "answer": "b"}\n'.encode("utf-16"))
    assert texts_in(project.cpt("read", "a.jsonl", "--text_field", "question", "--encoding", "utf-16")) == [
        "ö"
    ]


def test_a_record_past_the_limit_is_refused(project, monkeypatch):
    monkeypatch.setattr("cpt.data.records.MAX_RECORD_CHARS", 100)
    (project.folder / "a.jsonl").write_text(json.dumps({"text": "a" * 100}))
    project.cpt("read", "a.jsonl").refuses("line 1", "limit of 100")


@given(
    st.lists(st.text(min_size=1).filter(lambda text: not text.isspace()), min_size=1, max_size=5),
    st.booleans(),
)
def test_any_text_survives_json_lines(tmp_path_factory, texts, escaped):
    path = tmp_path_factory.mktemp("any") / "a.jsonl"
    path.write_text(
        "".join(json.dumps({"text": text}, ensure_ascii=escaped) + "\n" for text in texts), "utf-8"
    )
    assert ["".join(document.chunks) for document in Documents(Source(str(path)))] == texts


def test_reading_starts_without_torch(project):
    program = "import sys, cpt.cli; cpt.cli.main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, "read", project.folder / "law.jsonl"], check=True)
