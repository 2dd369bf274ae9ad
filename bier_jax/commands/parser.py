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
        name, given = self.name(value), vars(args).setdefault("_given", set())
        if name in given:
            parser.error(f"{name} is given twice. Give it once.")
        given.add(name)
        self.store(args, value)

    def name(self, value: Any) -> str:
        return "/".join(self.option_strings) or self.dest

    def store(self, args: Namespace, value: Any) -> None:
        setattr(args, self.dest, value)


class OncePerKey(_Once):
    """Lists `KEY=VALUE` texts. Options with the same `const`, which begins a key's name in
    messages, share their keys."""

    def name(self, value: str) -> str:
        return self.const + value.partition("=")[0]

    def store(self, args: Namespace, value: str) -> None:
        setattr(args, self.dest, [*getattr(args, self.dest), value])
