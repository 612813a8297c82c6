"""`cpt buffer`."""

import argparse
import json
import sys
from pathlib import Path

from cpt.errors import UserError
from cpt.lm.pretrained import Pretrained
from cpt.replay.buffer import Buffer
from cpt.run import checkpoints
from cpt.run.folder import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(
        "cpt buffer", description="Prints one JSON object for each row: its domain, group, scores and text."
    )
    parser.add_argument("run", type=Path, help="a run's folder")
    folder = RunFolder(parser.parse_args(sys.argv[2:]).run)
    checkpoint = folder.newest_whole_checkpoint()
    if checkpoint is None:
        raise UserError(f"{folder.root} has no checkpoint, which is where a run keeps its buffer.")
    saved = checkpoints.read(checkpoint)
    buffer, model = Buffer(sys.maxsize), saved["cpt"]["identity"]["model"]
    if "Replay" in saved["callbacks"]:
        buffer.load_state_dict(saved["callbacks"]["Replay"]["buffer"])
    export = next(folder.models.glob("[!.]*"), None)
    source = Pretrained(model["name"], model["commit"]) if export is None else Pretrained(str(export))
    for record in buffer.records(source.tokenizer.decode):
        print(json.dumps(record))
