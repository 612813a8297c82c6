"""Decides whether a run starts, continues or forks, and refuses what would spoil a folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from cpt import ranks
from cpt.data.kept import KeptText
from cpt.data.module import Domains
from cpt.data.sources import BASE
from cpt.errors import UserError, require
from cpt.lm.pretrained import Pretrained
from cpt.run import checkpoints
from cpt.run.folder import Record, RunFolder
from cpt.run.identity import Identity
from cpt.run.tally import Tally


class Run:
    """Opening one prepares its data and checks all that can be checked without weights.

    Nothing but the lock is written until `begin`.
    """

    copies_models = True  # of the run that it forks

    def __init__(
        self,
        root: Path,
        settings: dict[str, Any],
        model: Pretrained,
        data: Domains,
        start_from: Path | None,
        show_progress: bool,
    ) -> None:
        self.folder, self._data = RunFolder(root), data
        self._parent: RunFolder | None = None
        identity = Identity(settings, data.domain_settings(), [source.name for source in data.watch])
        # A mistake in the data of a new run should leave no folder behind.
        new = ranks.on_first(lambda: not root.exists()) and start_from is None
        if new:
            with ranks.together():
                data.prepare(model, show_progress)
                _ = data.plan
        try:
            old, self.checkpoint, forked_from = ranks.on_first(lambda: self._claim(start_from))
            with ranks.together():
                self.saved = {} if self.checkpoint is None else checkpoints.read(self.checkpoint)
                self.tally = Tally.from_state(self.saved["cpt"]["tally"]) if self.saved else Tally()
                if self.checkpoint is not None and not self._is_own(self.checkpoint):
                    self._parent = RunFolder(self.checkpoint.parent.parent)
                identity = self._checked(identity, old, model, show_progress, prepared=new and old is None)
        except BaseException:
            self.folder.unlock()
            raise
        self.record = Record(identity, [] if old is None else old.resumed_at, forked_from)

    @property
    def finished(self) -> list[str]:
        return self._data.names[: self.tally.position.domain]

    def is_complete(self) -> bool:
        results = self.folder.read_results() or {"stages": [], "watch": []}
        return results["stages"][1:] == self._data.names and results["watch"] == self.record.identity.watch

    def require_a_way_on(self) -> None:
        require(
            self.checkpoint is not None or not ranks.on_first(self.folder.has_trained),
            f"{self.folder.root} has trained domains but no whole checkpoint to go on from, and starting "
            "again would overwrite them. Set a new `trainer.default_root_dir`.",
        )

    def begin(self) -> None:
        """Makes the folder this run's."""
        if self.checkpoint is not None and len(self._data.plan):
            self.record.resumed_at.append(self.tally.steps)

        def write() -> None:
            self.folder.write_record(self.record)
            self._data.corpus.keep(KeptText(self.folder.text))
            if self._parent is not None and self.copies_models:
                self.folder.copy_models(self._parent, self.finished)

        ranks.on_first(write)

    def _is_own(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().is_relative_to(self.folder.root.resolve())

    def _claim(self, start_from: Path | None) -> tuple[Record | None, Path | None, str | None]:
        """The folder's record, the checkpoint to go on from, and the one that the run was forked from."""
        if start_from is not None:
            require(start_from.exists() or self.folder.record_file.exists(), _no_checkpoint(start_from))
        self.folder.lock()
        old = self.folder.read_record()
        forked_from = None if old is None else old.forked_from
        chosen = None
        if start_from is not None and not self._is_own(start_from):
            require(
                old is None or forked_from == str(start_from.resolve()),
                f"{self.folder.root} holds another run. To fork {start_from}, set a new "
                "`trainer.default_root_dir`.",
            )
            forked_from = str(start_from.resolve())
        elif start_from is not None:
            chosen = start_from
        if chosen is None and (newest := self.folder.newest_whole_checkpoint()) is not None:
            return old, newest, forked_from
        if chosen is None and forked_from is not None:
            chosen = Path(forked_from)
        if chosen is not None:
            chosen = _whole_checkpoint(chosen)
        return old, chosen, forked_from

    def _checked(
        self, identity: Identity, old: Record | None, model: Pretrained, show_progress: bool, prepared: bool
    ) -> Identity:
        data, position = self._data, self.tally.position
        saved = Identity(**self.saved["cpt"]["identity"]) if self.saved else None
        earlier = saved if old is None else old.identity

        def refuse_changes(identity: Identity) -> None:
            if old is not None and (change := next(identity.changes_since(old.identity), None)):
                raise UserError(
                    f"{self.folder.root} holds a run that this isn't: {change}.\n"
                    "Undo that, or set a new `trainer.default_root_dir` (and `--ckpt_path`, to fork it)."
                )
            begun = None if self._parent is None else position.domain + bool(position.step)
            if saved is not None and (change := next(identity.changes_since(saved, begun), None)):
                raise UserError(f"This run can't go on from {self.checkpoint}: {change}.")

        refuse_changes(identity)
        if earlier is not None and model.revision is None and model.name == earlier.model["name"]:
            model.revision = earlier.model["commit"]  # the hub's main branch may have moved since
        data.start = position
        if not prepared:
            text = None if earlier is None else KeptText((self._parent or self.folder).text, self.finished)
            data.prepare(model, show_progress, text)
        training = {name: text.store.digest for name, text in data.corpus.training.items()}
        if data.corpus.base is not None:
            training[BASE] = data.corpus.base.store.digest
        identity = replace(
            identity,
            model={"name": model.name, "commit": model.commit, "fingerprint": model.fingerprint},
            training_text={**({} if earlier is None else earlier.training_text), **training},
            evaluation_text={name: text.digest for name, text in data.corpus.eval_sets.items()},
        )
        refuse_changes(identity)
        return identity


def _whole_checkpoint(path: Path) -> Path:
    """The file itself, or the newest one in a run's folder or in its `checkpoints/`."""
    if path.is_file():
        checkpoints.verify(path)
        return path
    newest = RunFolder(path.parent if path.name == "checkpoints" else path).newest_whole_checkpoint()
    if newest is None:
        raise UserError(_no_checkpoint(path))
    return newest


def _no_checkpoint(path: Path) -> str:
    return f"`ckpt_path`: there is no checkpoint at {path}."
