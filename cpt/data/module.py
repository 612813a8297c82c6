"""The LightningDataModule: one stream through all the domains, with one batch for each optimizer step."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from lightning import LightningDataModule, Trainer

from cpt.data.corpus import Corpus, CorpusFiles, build_corpus
from cpt.data.kept import KeptText
from cpt.data.plan import Needs, Plan, Position, Stage
from cpt.data.sources import Domain, Source, check_names
from cpt.data.store import default_cache, open_store
from cpt.errors import require
from cpt.lm.pretrained import Pretrained

DEFAULT_SEQ_LEN = 512


class Domains(LightningDataModule):
    corpus: Corpus
    row_length: int

    def __init__(
        self,
        domains: list[Any],
        watch: list[Any] | None = None,
        seq_len: int | None = None,
        batch_size: int = 16,
        micro_batch_size: int | None = None,
        eval_share: float = 0.05,
        eval_tokens: int = 262_144,
        cache_dir: str | None = None,
    ) -> None:
        """The text of a run.

        Args:
            domains: The text to train on, in order. Each is a path, a `Domain`, or a mapping of its
                settings, such as `{path: law.jsonl, name: law, steps: 80}`.
            watch: Text that is scored at every stage, and never trained on. Each is a path, a `Source`, or a
                mapping.
            seq_len: Targets in a row. Default: 512, or the model's context if that is shorter.
            batch_size: Rows in one optimizer step, over all devices, replay included.
            micro_batch_size: Rows that a device runs at once. It changes memory and speed, not the result.
                By default it follows the sizes of the model and the device.
            eval_share: The share of a domain that is held out, unless it has an `eval_path`.
            eval_tokens: About the most tokens held out from one domain.
            cache_dir: Where tokenized text is kept. Default: `cpt` in the user's cache folder.
        """
        super().__init__()
        require(not isinstance(domains, str) and bool(domains), "`data.domains` needs a list of domains.")
        require(not isinstance(watch, str), "`data.watch` needs a list.")
        sizes = {"seq_len": seq_len, "batch_size": batch_size, "micro_batch_size": micro_batch_size}
        for key, size in {**sizes, "eval_tokens": eval_tokens}.items():
            require(size is None or size > 0, f"`data.{key}` must be above 0, not {size}.")
        require(0 < eval_share <= 0.5, f"`data.eval_share` must be above 0 and up to 0.5, not {eval_share}.")
        self.domains = [Domain.of(entry) for entry in domains]
        self.watch = [Source.of(entry) for entry in watch or ()]
        check_names([*self.domains, *self.watch])
        self.seq_len, self.batch_size, self.micro_batch_size = seq_len, batch_size, micro_batch_size
        self.eval_share, self.eval_tokens = eval_share, eval_tokens
        self.cache_dir = default_cache() if cache_dir is None else Path(cache_dir).expanduser()
        self.needs, self.start = Needs(), Position()
        self.plant: Callable[[Stage], None] | None = None  # secrets, in the first domain

    @property
    def seed(self) -> int:
        """What `seed_everything` set, or 0."""
        return int(os.environ.get("PL_GLOBAL_SEED", 0))

    @property
    def names(self) -> list[str]:
        return [domain.name for domain in self.domains]

    def result_settings(self) -> dict[str, Any]:
        """The settings that decide the result. The text itself is compared by its content."""
        keys = ("seq_len", "batch_size", "eval_share", "eval_tokens")
        return {"seed_everything": self.seed, **{f"data.{key}": getattr(self, key) for key in keys}}

    def domain_settings(self) -> dict[str, dict[str, Any]]:
        keys = ("steps", "tokens", "epochs", "weights")
        return {domain.name: {key: getattr(domain, key) for key in keys} for domain in self.domains}

    def prepare(self, model: Pretrained, show_progress: bool, kept: KeptText | None = None) -> None:
        """Checks, tokenizes and divides the text. It needs the model's tokenizer, but not its weights."""
        files = CorpusFiles(self.domains, self.watch, self.needs.base_data, kept)
        context = model.context
        self.row_length = self.seq_len or min(DEFAULT_SEQ_LEN, context or DEFAULT_SEQ_LEN)
        require(
            context is None or self.row_length <= context,
            f"`data.seq_len` is {self.row_length}, past the context of {model.name}, {context} tokens.",
        )
        stores = partial(open_store, tokenizer=model.tokenizer, cache=self.cache_dir, show=show_progress)
        self.corpus = build_corpus(
            files,
            stores,
            model.tokenizer,
            self.row_length,
            self.batch_size,
            self.eval_share,
            self.eval_tokens,
            self.needs.base_rows,
        )
        vars(self).pop("plan", None)

    @cached_property
    def plan(self) -> Plan:
        stages = [
            Stage(domain, index, self.corpus.training[domain.name], self.batch_size, self.needs, self.seed)
            for index, domain in enumerate(self.domains)
            if index >= self.start.domain
        ]
        if self.plant is not None and stages and stages[0].index == 0:
            self.plant(stages[0])
        plan = Plan(stages, self.start)
        if stages:
            require(
                plan.first_step < stages[0].steps,
                f"Domain {stages[0].name!r} would end after {stages[0].steps} steps, but the checkpoint is "
                f"at its step {plan.first_step}. Give it more `steps`.",
            )
        return plan

    def train_dataloader(self) -> Plan:
        return self.plan

    def val_dataloader(self) -> Any:
        return self.corpus.eval_sets.keys()  # for `validate`; a batch is a whole set

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # rows move a micro-batch at a time


def domains_of(trainer: Trainer) -> Domains:
    data = getattr(trainer, "datamodule", None)
    require(isinstance(data, Domains), "Give the trainer a `cpt.Domains` as its data module.")
    return cast(Domains, data)
