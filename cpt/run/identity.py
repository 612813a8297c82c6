"""What makes a run the run that it is, and which changes a continued or forked one may have."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from cpt.data.sources import BASE

# A fork keeps its weights, its buffer's rows and its scores, and so it must keep what these rest on.
KEPT_BY_A_FORK = (
    "data.seq_len",
    "data.eval_share",
    "data.eval_tokens",
    "exposure.canaries",
    "exposure.repeats",
    "model.from_scratch",
    "model.lora_rank",
    "model.lora_alpha",
    "model.lora_targets",
)


@dataclass
class Identity:
    settings: dict[str, Any]  # by their names on the command line
    domains: dict[str, dict[str, Any]]  # in order, each with its own settings
    watch: list[str]
    model: dict[str, Any] = field(default_factory=dict)  # its name, hub commit and fingerprint
    training_text: dict[str, str] = field(default_factory=dict)  # digests; these and the model come later
    evaluation_text: dict[str, str] = field(default_factory=dict)

    def changes_since(self, old: "Identity", forked_after: int | None = None) -> Iterator[str]:
        """What stops this from continuing `old`, or from forking it once so many domains have begun."""
        fork = forked_after is not None
        names = list(old.domains)[:forked_after]
        if list(self.domains)[: len(names)] != names:
            yield f"`data.domains` must begin with {', '.join(names)}"
            return
        yield from _changed(
            old.settings, self.settings, KEPT_BY_A_FORK if fork else old.settings | self.settings, "`{}`"
        )
        if not fork:
            for name, settings in old.domains.items():
                yield from _changed(settings, self.domains[name], settings, f"`{{}}` of domain {name!r}")
            yield from (f"`data.watch` had {name!r}" for name in old.watch if name not in self.watch)
        if self.model and self.model["fingerprint"] != old.model["fingerprint"]:
            yield f"`model.name` ({self.model['name']}) isn't the model it began with ({old.model['name']})"
        for name in names:
            if self.training_text.get(name, old.training_text[name]) != old.training_text[name]:
                yield f"the text of domain {name!r} has changed"
        base_texts = {each.training_text.get(BASE) for each in (old, self)}
        if len(base_texts - {None}) > 1:
            yield "the text of `replay.base_data` has changed"
        for name in names if fork else old.evaluation_text:
            if self.evaluation_text.get(name, old.evaluation_text[name]) != old.evaluation_text[name]:
                yield f"the evaluation text of {name!r} has changed"


def _changed(old: dict[str, Any], new: dict[str, Any], keys: Collection[str], label: str) -> Iterator[str]:
    for key in keys:
        if new.get(key) != old.get(key):
            before, now = ("unset" if value is None else value for value in (old.get(key), new.get(key)))
            yield f"{label.format(key)} was {before} and is now {now}"
