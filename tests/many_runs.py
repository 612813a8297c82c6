"""Runs the command once for each list of arguments in a JSON file, to spare starting ranks for each."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import cpt.cli

destroy, dist.destroy_process_group = dist.destroy_process_group, lambda: None
for arguments in json.loads(Path(sys.argv[1]).read_text()):
    sys.argv = ["cpt", *arguments]
    cpt.cli.main()
destroy()
