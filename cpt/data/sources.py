"""The settings that say where text is and how much of it to train on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

from cpt.errors import require

Format = Literal["text", "json", "csv", "tsv", "parquet"]
Unit = Literal["file", "paragraph", "line"]
READING = ("text_field", "group_field", "format", "unit", "encoding")
BASE = "base"  # the untrained model's stage, and the rows that stand for what it knew


@dataclass
class Source:
    """Some text, and how to read it.

    Args:
        path: A file, a folder, a glob, or a data set on the hub.
        name: What the results call it. Default: the file's or folder's name.
        text_field: The field that holds a record's text. Default: `text`, or the only field that could.
        group_field: The field that holds a record's group. Default: `group`, or the first subfolder.
        format: How to read every file. Default: by each file's ending.
        unit: What one document of a plain text file is.
        encoding: How the files' bytes become text.
        subset: A data set's configuration.
        split: A data set's split. Default: `train`, or its only one.
        revision: A data set's branch, tag or commit on the hub.
        max_documents: Read only the first so many.
    """

    path: str = ""
    name: str = ""
    text_field: str | None = None
    group_field: str | None = None
    format: Format | None = None
    unit: Unit = "file"
    encoding: str = "utf-8-sig"
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    max_documents: int | None = None

    def __post_init__(self) -> None:
        self.path, self.name = str(self.path or ""), str(self.name or "")  # YAML makes a number of `2024`
        require(bool(self.path), "A domain or watch set has an empty `path`.")
        self.name = self.name or _name_from(self.path)
        for key, kind in get_type_hints(type(self)).items():
            if key != "mix" and (value := getattr(self, key)) is not None:
                _check_type(f"`{key}` of {self.name!r}", value, kind)
                fits = isinstance(value, str) or 0 < value < float("inf")
                require(fits, f"`{key}` of {self.name!r} must be above 0, not {value}.")

    @classmethod
    def of(cls, entry: Any) -> Self:
        """From an entry of a list of sources: a path, a mapping of settings, or a source."""
        if isinstance(entry, cls):
            return entry
        if not isinstance(entry, Mapping):
            return cls(entry)
        known = [field.name for field in fields(cls)]
        for key in entry:
            require(key in known, f"{dict(entry)}: there is no setting `{key}`, only {', '.join(known)}.")
        require("path" in entry or "mix" in entry, f"{dict(entry)}: a domain or watch set needs a `path`.")
        return cls(**entry)


@dataclass
class Part(Source):
    """One source of a mix. Its share of the domain's tokens follows its `weight`."""

    weight: int | float = 1


@dataclass
class Domain(Source):
    """Text to train on. Give at most one of `steps`, `tokens` and `epochs`; the default is one pass.

    Args:
        eval_path: Text to score this domain on, whole. Default: text held out from `path`.
        eval_split: The same, as another split of the data set.
        mix: Several sources in place of `path`, each a path or a mapping with a `weight`.
        steps: Optimizer steps to train for.
        tokens: Tokens of the domain's own text to train on, replay not counted.
        epochs: Passes over the domain's text.
    """

    eval_path: str | None = None
    eval_split: str | None = None
    mix: list[Any] | None = None
    steps: int | None = None
    tokens: int | float | None = None
    epochs: int | float | None = None

    def __post_init__(self) -> None:
        self.eval_path = None if self.eval_path is None else str(self.eval_path)
        if self.mix is not None:
            self._check_mix()
        super().__post_init__()
        require(
            self.eval_path is None or self.eval_split is None,
            f"Domain {self.name!r} sets eval_path and eval_split: give only one.",
        )
        lengths = {"steps": self.steps, "tokens": self.tokens, "epochs": self.epochs}
        given = {key: value for key, value in lengths.items() if value is not None}
        require(len(given) < 2, f"Domain {self.name!r} sets {' and '.join(given)}: give only one.")

    def _check_mix(self) -> None:
        require(isinstance(self.mix, list) and bool(self.mix), "A domain's `mix` needs a list of sources.")
        self.mix = [Part.of(entry) for entry in self.mix or ()]
        for key in ("path", "subset", "split", "revision", "max_documents", "eval_split"):
            require(not getattr(self, key), f"A domain with a `mix` has no `{key}` of its own.")
        check_names(self.mix)
        self.name = self.name or "+".join(part.name for part in self.mix)
        self.path = " and ".join(part.path for part in self.mix)  # for messages

    @property
    def parts(self) -> list[Source]:
        """A mix's sources are read as the domain says, unless they say otherwise."""
        if self.mix is None:
            return [self]
        shared = {key: getattr(self, key) for key in READING}
        return [
            replace(
                part,
                **{key: value for key, value in shared.items() if getattr(part, key) == getattr(Source, key)},
            )
            for part in self.mix
        ]

    @property
    def weights(self) -> list[float]:
        return [1] if self.mix is None else [part.weight for part in self.mix]

    @property
    def evaluation(self) -> Source | None:
        """The text that the domain is scored on, unless that is held out from it."""
        reading = {key: getattr(self, key) for key in READING}
        if self.eval_split is not None:
            where: dict[str, Any] = {
                "subset": self.subset,
                "split": self.eval_split,
                "revision": self.revision,
            }
            return Source(self.path, self.name, **reading, **where)
        return None if self.eval_path is None else Source(self.eval_path, self.name, **reading)


def check_names(sources: list[Source]) -> None:
    """Names become folders and keys of the results, on file systems that may ignore letter case."""
    paths: dict[str, str] = {}
    for source in sources:
        name, folded = source.name, source.name.casefold()
        require(
            re.fullmatch(r'[^./\\:*?"<>|\x00-\x1f][^/\\:*?"<>|\x00-\x1f]*', name) is not None
            and len(name.encode(errors="replace")) <= 200,
            f"The name {name!r} can't be a folder's name. Give {source.path} another `name`.",
        )
        require(folded != BASE, f"'base' names the untrained model. Give {source.path} another `name`.")
        require(
            folded not in paths,
            f"The name {name!r} is repeated: for {paths.get(folded)} and {source.path}. "
            "Give each domain and watch set its own `name`.",
        )
        paths[folded] = source.path


def _check_type(setting: str, value: Any, kind: Any) -> None:
    options = (kind,) if get_origin(kind) in (None, Literal) else get_args(kind)
    words = [word for option in options if get_origin(option) is Literal for word in get_args(option)]
    types = tuple(option for option in options if isinstance(option, type))
    wanted = (
        ", ".join(words) or {str: "text", int: "a number" if float in types else "a whole number"}[types[0]]
    )
    fits = value in words or (isinstance(value, types) and not isinstance(value, bool))
    require(fits, f"{setting} must be {'one of ' * bool(words)}{wanted}, not {value!r}.")


def _name_from(path: str) -> str:
    """The last part of the path that isn't a pattern, without a file's endings."""
    whole = Path(path).expanduser().absolute()
    if whole.is_dir():
        return whole.resolve().name.lstrip(".") or "text"
    for part in reversed(whole.parts):
        stem = re.sub(r"(\.\w+)?(\.(gz|bz2|xz|zst))?$", "", part, count=1, flags=re.IGNORECASE)
        if name := re.split(r"[*?]", stem)[0].strip("._-/\\ "):
            return name
    return "text"
