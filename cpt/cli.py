"""The `cpt` command. Each subcommand is imported only when it runs, so the light ones start at once."""

import argparse
import os
import sys
from importlib import import_module

from cpt.allocator import keep_freed_memory
from cpt.errors import UserError

COMMANDS = {
    "fit": ("training", "Train through the domains, or continue a run."),
    "validate": ("training", "Score a model on the domains and watch sets, without training."),
    "plan": ("training", "Check the settings and the data, and show what a run would do."),
    "compare": ("compare", "Run a grid of settings and seeds, and compare them."),
    "influence": ("influence", "Find what the last domain's documents each do to the model."),
    "report": ("report", "Write a run's report again from its results."),
    "read": ("read", "Print the documents that training would get from a path."),
    "buffer": ("buffer", "Print the rows in a run's replay buffer, with their scores."),
}


def main() -> None:
    listing = "\n".join(f"  {name:11}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="cpt",
        usage="cpt COMMAND [--help] ...",
        description=f"Continual pretraining of Hugging Face language models.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    keep_freed_memory()  # before the imports, which make tensors
    try:
        import_module(f"cpt.command.{COMMANDS[command][0]}").main()
        sys.stdout.flush()
    except UserError as error:
        print(f"cpt: {error}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.strerror is None:
            raise
        sys.exit(f"cpt: {error.strerror}{f': {error.filename}' if error.filename else ''}.")
    except KeyboardInterrupt:
        sys.exit(130)
