"""Continual pretraining of Hugging Face language models, with an account of what was forgotten."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cpt.allocator import keep_freed_memory as keep_freed_memory
    from cpt.callbacks.base import Callback as Callback
    from cpt.callbacks.checkpoint import Checkpoint as Checkpoint
    from cpt.callbacks.evaluation import Evaluation as Evaluation
    from cpt.callbacks.export import Export as Export
    from cpt.callbacks.exposure import Exposure as Exposure
    from cpt.callbacks.progress import Progress as Progress
    from cpt.callbacks.replay import Replay as Replay
    from cpt.callbacks.row_scores import RowScores as RowScores
    from cpt.data.module import Domains as Domains
    from cpt.data.sources import Domain as Domain
    from cpt.data.sources import Source as Source
    from cpt.errors import UserError as UserError
    from cpt.module import ContinualLM as ContinualLM
    from cpt.replay.strategies.base import Strategy as Strategy

# Imported on first use, so that `cpt --help` and `cpt read` don't wait for torch.
_HOMES = {
    "Callback": "cpt.callbacks.base",
    "Checkpoint": "cpt.callbacks.checkpoint",
    "ContinualLM": "cpt.module",
    "Domain": "cpt.data.sources",
    "Domains": "cpt.data.module",
    "Evaluation": "cpt.callbacks.evaluation",
    "Export": "cpt.callbacks.export",
    "Exposure": "cpt.callbacks.exposure",
    "Progress": "cpt.callbacks.progress",
    "Replay": "cpt.callbacks.replay",
    "RowScores": "cpt.callbacks.row_scores",
    "Source": "cpt.data.sources",
    "Strategy": "cpt.replay.strategies.base",
    "UserError": "cpt.errors",
    "keep_freed_memory": "cpt.allocator",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cpt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
