"""What a run keeps of its text, so that it can take another domain when its first files are gone."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

import numpy as np

from cpt.data.holdout import HeldOut
from cpt.data.windows import EvalSet
from cpt.disk import replacing
from cpt.errors import UserError, first_line

SUBFOLDERS = {EvalSet: "evaluation", HeldOut: "hashes"}


@dataclasses.dataclass
class KeptText:
    folder: Path
    finished: Collection[str] = ()  # the domains whose training files are no longer needed

    def has(self, kind: type[EvalSet | HeldOut], name: str) -> bool:
        return (self.folder / SUBFOLDERS[kind] / name).is_dir()

    def load[Record: (EvalSet, HeldOut)](self, kind: type[Record], name: str) -> Record:
        folder = self.folder / SUBFOLDERS[kind] / name
        files = [folder / f"{field.name}.npy" for field in dataclasses.fields(kind)]
        try:
            return kind(*(np.asarray(np.load(file, mmap_mode="r")) for file in files))
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{folder} is damaged ({first_line(error)}). Bring {name!r} back.") from error

    def save(self, name: str, record: EvalSet | HeldOut) -> None:
        with replacing(self.folder / SUBFOLDERS[type(record)] / name) as folder:
            folder.mkdir()
            for field in dataclasses.fields(record):
                np.save(folder / f"{field.name}.npy", getattr(record, field.name), allow_pickle=False)
