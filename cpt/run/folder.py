"""The files of a run's folder, and the lock that gives it one writer."""

import json
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from cpt.bars import say
from cpt.disk import read_json, replacing, write_atomically
from cpt.errors import UserError, require
from cpt.run import checkpoints
from cpt.run.identity import Identity

FORMAT = 1


@dataclass
class Record:
    """`run.json`: which run owns the folder, and its history."""

    identity: Identity
    resumed_at: list[int] = field(default_factory=list)
    forked_from: str | None = None


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.record_file, self.results = root / "run.json", root / "results.json"
        self.models, self.checkpoints, self.text = root / "models", root / "checkpoints", root / "text"
        self._lock = FileLock(root / ".lock")

    def lock(self) -> None:
        """The system lets go of it when the process dies, so no stale lock outlives a crash."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout as error:
            raise UserError(
                f"Another run is writing {self.root}. Wait for it, or use another folder."
            ) from error
        except OSError as error:
            raise UserError(
                f"Can't write `trainer.default_root_dir`, {self.root}: {error.strerror}."
            ) from error

    def unlock(self) -> None:
        self._lock.release(force=True)

    def read_record(self) -> Record | None:
        if not self.record_file.exists():
            for path in (self.results, self.models, self.checkpoints, self.text):
                require(
                    not path.is_file() and not any(path.glob("*")),
                    f"{path} is in the way, and it isn't cpt's. Set another `trainer.default_root_dir`.",
                )
            return None
        saved = read_json(self.record_file)
        require(saved["format"] <= FORMAT, f"{self.root} was made by a newer cpt. Upgrade to continue it.")
        return Record(Identity(**saved["identity"]), saved["resumed_at"], saved["forked_from"])

    def write_record(self, record: Record) -> None:
        write_atomically(self.record_file, json.dumps({"format": FORMAT, **asdict(record)}, indent=1))

    def read_results(self) -> dict[str, Any] | None:
        return read_json(self.results) if self.results.exists() else None

    def newest_whole_checkpoint(self) -> Path | None:
        for path in checkpoints.newest_first(self.checkpoints):
            try:
                checkpoints.verify(path)
            except checkpoints.Damaged as damage:
                say(f"{damage} Passing over it.")
            else:
                return path
        return None

    def has_trained(self) -> bool:
        return any(self.models.glob("[!.]*")) or len((self.read_results() or {}).get("stages", [])) > 1

    def copy_models(self, parent: "RunFolder", names: list[str]) -> None:
        for name in names:
            if (parent.models / name).is_dir() and not (self.models / name).exists():
                with replacing(self.models / name) as unfinished:
                    shutil.copytree(parent.models / name, unfinished)


def default_root(model: str, domains: list[str], settings: Any) -> Path:
    """The same settings find the same folder again, and other settings get their own."""
    label = re.sub(r"[^\w.-]+", "_", "-".join([Path(model).name, *domains]))[:60].strip(".-")
    return Path("runs") / f"{label}-{xxhash.xxh32_hexdigest(repr(settings).encode())}"
