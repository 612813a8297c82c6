"""`cpt fit`, `cpt validate` and `cpt plan`, as a LightningCLI."""

import logging
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from cpt import ranks
from cpt.bars import say
from cpt.callbacks.base import Callback
from cpt.callbacks.checkpoint import Checkpoint
from cpt.callbacks.evaluation import Evaluation
from cpt.callbacks.export import Export
from cpt.callbacks.exposure import Exposure
from cpt.callbacks.progress import Progress
from cpt.callbacks.replay import Replay
from cpt.cli import COMMANDS
from cpt.command.parser import Parser, with_configs_found
from cpt.data.module import Domains
from cpt.disk import write_atomically
from cpt.errors import UserError, first_line, missing_extra, require
from cpt.lifecycle import callbacks_of
from cpt.module import ContinualLM
from cpt.report.tables import plan_table, results_tables
from cpt.run.trainer_settings import check_trainer

LOGGER_EXTRAS = ("tensorboard", "wandb")
TRAINER_DEFAULTS = {
    "precision": "bf16-mixed",  # allowed, not forced: the probe decides
    "max_epochs": 1,
    "log_every_n_steps": 1,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "inference_mode": False,  # FSDP2 can't gather weights under it
}


def main() -> None:
    try:
        run_command(sys.argv[1:])
    except UserError:
        if not ranks.all_are_here() or ranks.rank() == 0:  # one report is enough for a mistake that all share
            raise
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def run_command(arguments: list[str]) -> "Command":
    # Lightning starts the other ranks with `sys.argv`.
    given, sys.argv[1:] = sys.argv[1:], with_configs_found(arguments)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    try:
        return Command(
            ContinualLM,
            Domains,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            save_config_callback=None,
            parser_class=Parser,
            parser_kwargs={"prog": "cpt"},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )
    finally:
        sys.argv[1:] = given


class SaveConfig(Callback):
    """Writes `config.yaml` once the folder is this run's."""

    def __init__(self, text: str) -> None:
        self.text = text

    def on_run_ready(self, trainer: Trainer, module: ContinualLM) -> None:
        path = module.run.folder.root / "config.yaml"

        def write() -> None:
            original = path.with_name("config.original.yaml")
            if path.exists() and not original.exists() and not path.read_bytes().startswith(b"# lightning"):
                shutil.copy(path, original)  # the user's own file
            write_atomically(path, self.text)

        ranks.on_first(write)


class Command(LightningCLI):
    model: ContinualLM
    datamodule: Domains

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"fit": set(), "validate": set(), "plan": set()}

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        """All three take the same settings, so that one config serves them. Only the one in use is built."""
        command = sys.argv[1]
        subparser = self.init_parser(description=COMMANDS[command][1])
        self._add_arguments(subparser)
        self._subcommand_parsers = {command: subparser}
        parser.add_subcommands().add_subcommand(command, subparser)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Replay, "replay")
        parser.add_lightning_class_args(Evaluation, "evaluation")
        parser.add_lightning_class_args(Exposure, "exposure")
        parser.add_class_arguments(Checkpoint, "checkpoint", skip={"start_from"})
        parser.add_argument(
            "--ckpt_path", type=str | None, help="A checkpoint to go on from or, with a new folder, to fork."
        )

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings beat the command line."""

    def _set_seed(self) -> None:
        seed = self._get(self.config, "seed_everything")
        require(
            seed is not False and 0 <= seed < 2**32,
            f"`seed_everything` needs a number from 0 to {2**32 - 1:,}, not {seed}.",
        )
        super()._set_seed()

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:  # how jsonargparse reports any error in making a logger or a callback
            if lacking := re.search(rf"(Requirement|Neither) .({'|'.join(LOGGER_EXTRAS)})", str(error)):
                raise missing_extra(lacking[2], lacking[2], "`trainer.logger`") from error
            if cause := re.search(r"Problem with given class_path (.*\n.*)", str(error)):
                raise UserError(f"`trainer`: {' '.join(cause[1].split())}") from error
            if cause := re.search(r"\nErrors:\n *- (.*)", str(error)):
                raise UserError(f"`trainer`: {cause[1]}") from error
            raise

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Any]) -> Trainer:
        extra = config.get("callbacks") or []
        callbacks = [Export(), *callbacks, *(extra if isinstance(extra, list) else [extra])]
        self.evaluation, self.replay, self.exposure = (
            self._get(self.config_init, key) for key in ("evaluation", "replay", "exposure")
        )
        if config["enable_checkpointing"] is not False:
            checkpoint = self._get(self.config_init, "checkpoint")
            if (start := self._get(self.config, "ckpt_path")) not in (None, "last"):
                checkpoint.start_from = Path(start).expanduser()
            callbacks.append(checkpoint)
        else:
            require(
                not self._get(self.config, "ckpt_path"), "`ckpt_path` needs `trainer.enable_checkpointing`."
            )
        if config["enable_progress_bar"] is not False and not any(
            isinstance(c, ProgressBar) for c in callbacks
        ):
            callbacks.append(Progress())

        root = config["default_root_dir"]
        if root is None:
            root = self.model.default_root(callbacks, self.datamodule, str(config["precision"]))
        self.root = self.model.given_root = Path(root).expanduser()
        self.config[f"{self.subcommand}.trainer.default_root_dir"] = str(root)
        logs = self.root / "validate" if self.subcommand == "validate" else self.root
        if config["strategy"] in ("fsdp2", ModelParallelStrategy.__name__):  # Lightning has no name for it
            config["strategy"] = ModelParallelStrategy()
        if config["logger"] in (None, True):
            config["logger"] = CSVLogger(logs)
        text = self._parser(self.subcommand).dump(self.config[str(self.subcommand)], skip_none=False)
        callbacks.append(SaveConfig(text))
        try:
            return Trainer(**{**config, "callbacks": callbacks, "default_root_dir": logs})
        except (MisconfigurationException, ValueError) as error:
            raise UserError(f"`trainer`: {first_line(error)}") from error

    def _run_subcommand(self, subcommand: str) -> None:
        getattr(self, subcommand)()

    def fit(self) -> None:
        trainer, model = self.trainer, self.model
        environment = getattr(trainer.strategy, "cluster_environment", None)
        if environment is None or not environment.creates_processes_externally:
            # Before any other process starts, or any log is made.
            run = model.open_run(trainer, self.datamodule)
            if run.is_complete():
                run.folder.unlock()
                print(results_tables(run.folder.read_results() or {}))
                print(f"\nThe run in {self.root} is complete.")
                return
        trainer.fit(model, datamodule=self.datamodule)
        if trainer.is_global_zero:
            print(f"\n{results_tables(self.evaluation.latest)}\n")
            if model.run.is_complete():
                last = model.run.folder.models / self.datamodule.names[-1]
                print(f"The run in {self.root} is complete. The last model is {last}")
                if self.evaluation.report:
                    print(f"Open {self.root / 'report.html'} to see what was gained and lost.")
            else:
                print(f"Stopped after step {model.tally.steps}, before the end of the run in {self.root}")
        if model.tally.skipped_steps:
            say(f"{model.tally.skipped_steps} steps were skipped, because their gradient wasn't finite.")

    def validate(self) -> None:
        require(
            not self._get(self.config, "ckpt_path"),
            "`validate` scores `model.name`, not a checkpoint. Set it to a folder under the run's models/.",
        )
        self.trainer.validate(self.model, datamodule=self.datamodule, verbose=False)
        if self.trainer.is_global_zero:
            print(
                f"{results_tables(self.evaluation.latest)}\n\nWrote {self.root / 'validate' / 'results.json'}"
            )

    def plan(self) -> None:
        data = self.datamodule
        check_trainer(self.trainer)
        self.model.attune(callbacks_of(self.trainer), data)
        data.prepare(self.model.pretrained, self.trainer.progress_bar_callback is not None)
        for note in data.corpus.notes:
            say(note)
        print(plan_table(data))
        kept = f"{self.replay.fraction:.0%} of each batch, from at most {self.replay.buffer.capacity:,} rows"
        print(f"Replay: {self.replay.name}" + f", {kept}." * bool(self.replay.fraction))
