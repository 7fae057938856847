"""Turns a format's markup into Lark expressions.

No regex matches a special token, so markup is split at those. The text between two is one lexeme, since llguidance's
lexer is greedy and does not backtrack.
"""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from baton.text.chat.formats import HOLE
from baton.text.grammar import ANY_TEXT, Lark

Atom = str | int  # an expression for text, or a special token's id

GAP = r"/[ \n]{0,2}/"  # bounded, or a small model may write white space until its token limit
_ID = "/[A-Za-z0-9_-]{1,32}/"


class MarkupGrammar:
    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def atoms(self, markup: str, **holes: str) -> list[Atom]:
        """`holes` has an expression for each hole. White space is optional, and is left out at the end."""
        atoms: list[Atom] = []
        for part in filter(None, HOLE.split(markup.rstrip())):
            if HOLE.fullmatch(part):
                atoms.append({"id": _ID, **holes}[part[1:-1]])
                continue
            for piece in filter(None, re.split(r"(\s+)", part)):
                atoms += [GAP] if piece.isspace() else self.exact(piece)
        return atoms

    def exact(self, text: str) -> list[Atom]:
        pieces = self._lark.split_at_special_tokens(text)
        return [json.dumps(each, ensure_ascii=False) if isinstance(each, str) else each for each in pieces]

    def sequence(self, atoms: Iterable[Atom], *, is_lazy: bool = False) -> str:
        """A lazy lexeme ends as soon as it matches, even if others could go on."""
        parts: list[str] = []
        for is_token, group in groupby(atoms, lambda atom: isinstance(atom, int)):
            if is_token:
                parts += [f"<[{token}]>" for token in group]
            else:
                terminal = self._lark.terminal(" ".join(map(str, group)))
                parts.append(self._lark.rule(terminal, "[lazy]") if is_lazy else terminal)
        return " ".join(parts)

    def free_text(self, endings: Iterable[str]) -> str:
        """Any text, with any special tokens but those that begin these markers."""
        in_endings = ([atom for atom in self.exact(each) if isinstance(atom, int)] for each in endings)
        tokens = self._lark.special_tokens_except(each[0] for each in in_endings if each)
        return self._lark.rule(f"{ANY_TEXT} ({tokens} {ANY_TEXT})*" if tokens else ANY_TEXT)

    def text_until(self, marker: str, *, after: Sequence[Atom] = (), other_endings: Iterable[str] = ()) -> str:
        """`after`, any text, and then the marker."""
        atoms, text = self.exact(marker), self.free_text([marker, *other_endings])
        first_token = next((place for place, atom in enumerate(atoms) if isinstance(atom, int)), None)
        if first_token is not None:  # the text takes in whatever the marker has before its token
            return f"{self.sequence(after)} {text} {self.sequence(atoms[first_token:])}"
        if after and not any(isinstance(atom, int) for atom in after):
            return self.sequence([*after, ANY_TEXT, *atoms], is_lazy=True)
        return f"{self.sequence(after)} {text} {self.sequence([ANY_TEXT, *atoms], is_lazy=True)}"

    def raw_text(self, pattern: str, closer: str) -> str:
        """Text that matches the pattern, and that the parser will not end early."""
        return f"({pattern} & ~({ANY_TEXT} {json.dumps(closer, ensure_ascii=False)} {ANY_TEXT}))"
