"""What a user would write with transformers' Trainer for the job in a cpt config: the contender of `speed`.

As in transformers' language-modelling example, texts are joined and cut into blocks. It scores every set
before training and after each domain, and saves each domain's model and optimizer, as cpt does.
"""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers


def main(config_file: str, precision: str) -> None:
    config = json.loads(Path(config_file).read_text())
    data, name = config["data"], config["model"]["name"]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def blocks(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        documents = ([*tokens, tokenizer.eos_token_id] for tokens in tokenizer(batch["text"])["input_ids"])
        tokens, size = list(itertools.chain.from_iterable(documents)), data["seq_len"]
        rows = [tokens[first : first + size] for first in range(0, len(tokens) - size + 1, size)]
        return {"input_ids": rows, "labels": rows}

    def load(path: str) -> Any:
        texts = datasets.Dataset.from_json(path, cache_dir=f"{precision}/cache")
        return texts.map(blocks, batched=True, remove_columns=texts.column_names)

    sets = {
        source["name"]: load(source.get("eval_path", source["path"]))
        for source in data["domains"] + data["watch"]
    }
    scores: list[dict[str, float]] = []
    for domain in data["domains"]:
        settings = transformers.TrainingArguments(
            f"{precision}/{domain['name']}",
            max_steps=domain["steps"],
            warmup_steps=domain["steps"] // 10,
            learning_rate=config["model"]["lr"],
            per_device_train_batch_size=data["batch_size"],
            per_device_eval_batch_size=data["batch_size"],
            bf16=precision == "bf16",
            use_cpu=not torch.cuda.is_available(),
            report_to=[],
        )
        trainer = transformers.Trainer(
            model, settings, transformers.default_data_collator, load(domain["path"]), sets, tokenizer
        )
        if not scores:
            scores.append(trainer.evaluate())
        trainer.train()
        scores.append(trainer.evaluate())
    losses = {name: [stage[f"eval_{name}_loss"] for stage in scores] for name in sets}
    Path(precision, "results.json").write_text(json.dumps({"R": {"loss": losses}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
