"""The parser of one command. Those that launch something also read --config and SGLang's flags."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from baton.cli.launch_line import PLACEHOLDER, GivenFlag, Translator, nearest_name, split_flags
from baton.cli.sglang_flags import FlagTable
from baton.errors import SetupError

_MODEL_FLAGS = ("--model-path", "--model")


class CommandParser(argparse.ArgumentParser):
    example = ""
    _sglang_flags: FlagTable | None = None

    def take_launch_lines(self, sglang_flags: FlagTable) -> None:
        self._sglang_flags = sglang_flags
        self.add_argument(PLACEHOLDER, action="store_true", help=argparse.SUPPRESS)
        self.add_argument_group("config file").add_argument(
            "--config", metavar="FILE", help="a YAML file of flags and their values; the command line overrides it"
        )

    def format_help(self) -> str:
        return f"example:\n  {self.example}\n\n{super().format_help()}"

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see `{self.prog} --help`\n")

    def refuse_unknown(self, words: Sequence[str]) -> NoReturn:
        nearest = nearest_name(words[0].partition("=")[0], self._option_string_actions)
        self.error(f"unrecognized arguments: {' '.join(words)}" + f" (did you mean {nearest}?)" * bool(nearest))

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        notes: list[str] = []
        flags: list[GivenFlag] = []
        if self._sglang_flags:
            translator = Translator(self._option_string_actions, self._sglang_flags)
            try:
                flags = self._own_flags(split_flags(args), translator)
            except SetupError as error:
                self.exit(2, f"{self.prog}: error: {error}\n")
            args, notes = [word for flag in flags for word in flag.words()], translator.notes
        arguments, unknown = super().parse_known_args(args, namespace)
        if self._sglang_flags:
            arguments.notes = list(dict.fromkeys(notes))
        if hasattr(arguments, "model") and not unknown:
            self._settle_model(arguments, any(flag.place and flag.name in _MODEL_FLAGS for flag in flags))
        return arguments, unknown

    def _own_flags(self, given: list[GivenFlag], translator: Translator) -> list[GivenFlag]:
        actions = self._option_string_actions
        paths = [flag.values[0] for flag in given if flag.name == "--config" and flag.values]
        if not paths:
            return translator.translate(given)
        if len(paths) > 1:
            raise SetupError("--config is given twice; give one file")
        from baton.cli.config_file import check_values, read_config_file

        def option_of(flag: GivenFlag) -> str:
            return actions[flag.name].dest if flag.name in actions else flag.name

        def not_overridden(flags: list[GivenFlag]) -> list[GivenFlag]:
            typed = {option_of(flag) for flag in flags if not flag.place}
            return [flag for flag in flags if not flag.place or option_of(flag) not in typed]

        # Once before translating, so that the command line can replace a refused value, and once for the new names.
        flags = not_overridden([*given, *read_config_file(paths[0], actions, translator.knows)])
        flags = not_overridden(translator.translate(flags))
        from_file = [flag for flag in flags if flag.place]
        for flag in from_file:
            check_values(flag, actions.get(flag.name))
        return from_file + [flag for flag in flags if not flag.place]

    def _settle_model(self, arguments: argparse.Namespace, is_in_file: bool) -> None:
        """The model may be given with its flag or without."""
        model = vars(arguments).pop("model")
        if model and arguments.model_path and not is_in_file:
            self.error(f"the model is given twice, as --model-path and as {model!r}")
        arguments.model_path = model or arguments.model_path
        if not arguments.model_path:
            self.error("give the model, as the first argument or as --model-path")
