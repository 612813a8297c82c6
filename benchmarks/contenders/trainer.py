"""transformers' Trainer: as its language-modelling example runs it, or `tuned`, `compiled`, `liger`."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from benchmarks.contenders.job import DEVICE, Job, Stopwatch, tune_process


class Blocks(torch.utils.data.IterableDataset):
    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for row in torch.load("blocks.pt"):
            # A row's first token is no target, but for some models the Trainer would count it in the mean.
            yield {"input_ids": row, "labels": F.pad(row[1:], (1, 0), value=-100)}


def main() -> None:
    (job, features), watch = Job.given(), Stopwatch()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    for module in model.modules():  # cpt has none, and the loss couldn't be checked
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if "tuned" in features:
        tune_process()
        model.config.use_cache = False
    if compiled := "compiled" in features:
        # Block by block it runs as fast as whole, and takes a fraction of the time to compile.
        for module in model.modules():
            if type(module).__name__ in model._no_split_modules:
                module.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)

    class Laps(transformers.TrainerCallback):
        def on_log(self, *args: Any, **kwargs: Any) -> None:
            watch.lap(loss=kwargs["logs"]["loss"])

    settings = transformers.TrainingArguments(
        "trainer",
        max_steps=job.steps,
        per_device_train_batch_size=job.peer_micro_batch_size,
        gradient_accumulation_steps=job.batch_size // job.peer_micro_batch_size,
        optim="adamw_torch_fused",  # the default
        bf16=job.bf16,
        use_cpu=DEVICE == "cpu",
        use_liger_kernel="liger" in features,
        # Beside the compiler, only its fused head is of use.
        liger_kernel_config=dict.fromkeys(("rope", "rms_norm", "swiglu"), False) if compiled else None,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = transformers.Trainer(
        model, settings, transformers.default_data_collator, Blocks(), callbacks=[Laps()]
    )
    trainer.train()


if __name__ == "__main__":
    main()
