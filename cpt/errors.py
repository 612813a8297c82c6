"""The one exception that the command shows without a traceback."""

from importlib import import_module
from typing import Any


class UserError(Exception):
    """A mistake in the settings, the data or the model, told in a line or two that name the cause."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def import_extra(module: str, extra: str, user: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra, user) from error


def missing_extra(package: str, extra: str, user: str) -> UserError:
    return UserError(f"{user} needs {package}. Install it with: pip install 'cpt-lightning[{extra}]'")


def first_line(error: BaseException) -> str:
    """A library's complaint, without the paragraphs of advice that follow it."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
