"""LightningCLI's parser, with its complaints cut to a line."""

from typing import NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from cpt.errors import UserError


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(message) from ex
