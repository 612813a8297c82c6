"""LightningCLI's parser, with its complaints cut to a line."""

import re
from importlib import resources
from pathlib import Path
from typing import NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from cpt.errors import UserError, first_line

PLAIN_WORDS = {
    r"Expected an? (<class '(\w+\.)*(\w+)'>)": r"expected \3",
    r"Expected an? typing\.Literal\[(.*?)\]": r"expected one of \1",
    r"Expected a dot import path string: .*": "expected a class's import path",
}
UNHELPFUL = re.compile(r"Expected a path but|Does not validate|NoneType|^(Subtypes|Errors|Given value)")


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(shorten(message)) from ex


def shorten(message: str) -> str:
    message = re.sub(r"\b(fit|validate|plan)\.(?=model|data)", "", message)
    about_key = re.match(r'(?s)Parser key "(.+?)":(.*)', message)
    if about_key is None:
        return " ".join(message.split()).removesuffix(".") + "."
    key, details = about_key.groups()
    reasons = [line.strip(" -") for line in details.splitlines() if line.strip()]
    reason = "; ".join(dict.fromkeys(line for line in reasons if not UNHELPFUL.search(line)))
    for pattern, words in PLAIN_WORDS.items():
        reason = re.sub(pattern, words, reason)
    given = re.findall(r"Given value: (?!Namespace)(.{1,80})", details)
    refused = f" can't be {given[-1]}" if given else ""
    return f"`{key}`{refused}: {reason[:400].replace(':;', ':')}."


def with_configs_found(arguments: list[str]) -> list[str]:
    """Puts in the path of each shipped recipe that is given by name, and names any config that is broken."""
    found: list[str] = []
    for argument in arguments:
        if argument.startswith("--config="):
            found += ["--config", _find_config(argument.removeprefix("--config="))]
        else:
            found.append(_find_config(argument) if found and found[-1] in ("--config", "-c") else argument)
    return found


def _find_config(name: str) -> str:
    if not re.fullmatch(r"[^{\n]{1,255}", name):  # the settings themselves
        return name
    if Path(name).is_file():
        try:
            yaml.compose(Path(name).read_text(encoding="utf-8-sig"))
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise UserError(f"{name}, line {line}: not valid YAML ({error.problem}).") from error
        except (yaml.YAMLError, UnicodeError) as error:
            raise UserError(f"{name}: not YAML in UTF-8 ({first_line(error)}).") from error
        return name
    for package in ("cpt.recipes.configs", "cpt.recipes.callbacks"):
        if (recipe := resources.files(package) / f"{name}.yaml").is_file():
            return str(recipe)
    return name
