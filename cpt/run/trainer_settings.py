"""Which of Lightning's settings a run can honour."""

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy

from cpt.errors import require
from cpt.lm.precision import MIXED

LIGHTNING_MAX_EPOCHS = 1000  # what Lightning sets when the user doesn't


def check_trainer(trainer: Trainer) -> None:
    """Refuses Lightning's settings that would be ignored or give a wrong result, and names what to use."""
    instead = {
        "gradient_clip_val": (not trainer.gradient_clip_val, "`model.clip_norm`"),
        "accumulate_grad_batches": (
            trainer.accumulate_grad_batches == 1,
            "`data.batch_size` for the whole step, and `data.micro_batch_size` for what runs at once",
        ),
        "max_epochs": (trainer.max_epochs in (None, -1, 1, LIGHTNING_MAX_EPOCHS), "`epochs` on a domain"),
        "min_epochs": (not trainer.min_epochs, "`epochs` on a domain"),
        "min_steps": (not trainer.min_steps, "`steps` on a domain"),
        "overfit_batches": (not vars(trainer)["overfit_batches"], "`epochs` on a small domain"),
        "precision": (
            trainer.precision in MIXED,
            f"it to one of {', '.join(MIXED)}, which keep float32 weights",
        ),
        "strategy": (
            isinstance(trainer.strategy, SingleDeviceStrategy | ModelParallelStrategy)
            or (type(trainer.strategy) is DDPStrategy and trainer.strategy._start_method == "popen"),
            "it to auto, ddp or fsdp2 (in a script, `ModelParallelStrategy()`)",
        ),
    }
    for key, (fits, remedy) in instead.items():
        require(fits, f"cpt can't use this `trainer.{key}`. Set {remedy}.")
