"""A parser that drops nothing silently: an option that takes one value may be given once."""

from argparse import Action, ArgumentParser, Namespace
from typing import Any, NoReturn

from bier_jax.commands import output


class Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        for name in (None, "store"):
            self.register("action", name, _Once)

    def error(self, message: str) -> NoReturn:
        super().error(output.plain(message))


class _Once(Action):
    def __call__(
        self, parser: ArgumentParser, args: Namespace, value: Any, option: str | None = None
    ) -> None:
        given = vars(args).setdefault("_given", set())
        if self.dest in given:
            parser.error(f"{option} is given twice. Give it once.")
        given.add(self.dest)
        setattr(args, self.dest, value)
