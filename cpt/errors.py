"""The one exception that the command shows without a traceback."""


class UserError(Exception):
    """A mistake in the settings, the data or the model, told in a line or two that name the cause."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def first_line(error: BaseException) -> str:
    """A library's complaint, without the paragraphs of advice that follow it."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
