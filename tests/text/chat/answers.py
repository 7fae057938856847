"""Writes answers with a model's template, and reads them back with its parser and its grammar."""

import json
import random
from functools import cached_property
from itertools import pairwise

import numpy as np
from hypothesis import strategies as st

from baton.text.chat.events import Arguments, BlockEnd, CallStart, Reasoning, Text
from baton.text.chat.grammar import AnswerRules, answer_expression
from baton.text.chat.parser import AnswerLayout, AnswerParser
from baton.text.grammar import Lark
from baton.text.grammar_process import GrammarSetup, compile_source, load_vocabulary, special_token_ids
from baton.text.tokenizer_process import pack
from tests.text.chat.templates import END
from tests.text.saved_tokenizers import assistant, user

QUESTION = [user("Go")]
TYPES = {
    "text": "string",
    "count": "integer",
    "ratio": "number",
    "is_on": "boolean",
    "items": "array",
    "more": "object",
}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
SCHEMAS = dict.fromkeys(("get", "get_time", "files.read-all"), SCHEMA)
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
AWKWARD = [*"\"'\\{}[]()<>,:=\n\t é😀", "null", "12", "\\n", "\\u00e9", "</", "```", "True"]


def any_calls(most, pieces=AWKWARD):
    texts = st.lists(st.sampled_from([*pieces, "a", "word "]), max_size=6).map("".join)
    numbers = st.floats(allow_nan=False, allow_infinity=False)
    scalars = st.none() | st.booleans() | st.integers() | numbers | texts
    keys = st.sampled_from(["a", "b_2", "c"])
    values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=4)
    properties = {"text": texts, "count": st.integers(), "ratio": numbers, "is_on": st.booleans()}
    properties |= {"items": st.lists(values, max_size=3), "more": st.dictionaries(keys, values)}
    call = st.tuples(st.sampled_from(list(SCHEMAS)), st.fixed_dictionaries({}, optional=properties))
    return st.lists(call, min_size=1, max_size=most)


def cut(text, places):
    return [text[start:end] for start, end in pairwise([0, *sorted(each % (len(text) + 1) for each in places), None])]


def parse(layout, pieces, is_cut=False):
    """The reasoning, the text and the calls. A call that is not complete has its arguments as text."""
    parser, reasoning, text, calls, is_in_call = AnswerParser(layout), "", "", [], False
    events = [event for piece in pieces for event in parser.push(piece)]
    for event in events + parser.push("", is_last=True, is_cut=is_cut):
        match event:
            case Reasoning():
                reasoning += event.text
            case Text():
                text += event.text
            case CallStart():
                calls.append((event.name, ""))
                is_in_call = True
            case Arguments():
                calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
            case BlockEnd() if is_in_call:
                calls[-1], is_in_call = (calls[-1][0], json.loads(calls[-1][1])), False
    return reasoning, text, calls


class Writer:
    """Stands for the model that was trained on a prompter's template."""

    def __init__(self, prompter):
        self.prompter = prompter
        self.chat_format = prompter.chat_format
        self.most_calls = (
            3 if self.chat_format.tool_format.continuations and self.chat_format.traits.takes_parallel_calls else 1
        )

    def layout(self, schemas=SCHEMAS, **options):
        return AnswerLayout(
            self.chat_format.reasoning, tool_format=self.chat_format.tool_format, schemas=schemas, **options
        )

    def write(self, calls, text="", reasoning=""):
        written = [
            {"id": f"c{at}", "function": {"name": name, "arguments": each}} for at, (name, each) in enumerate(calls)
        ]
        messages = [*QUESTION, assistant(text, reasoning_content=reasoning, tool_calls=written)]
        prompt = self.prompter.ids(QUESTION, tools=TOOLS)
        whole = self.prompter.ids(messages, tools=TOOLS, chat_template_kwargs={"add_generation_prompt": False})
        start = next((at for at, token in enumerate(prompt) if whole[at] != token), len(prompt))
        return self.prompter.tokenizer.decode(whole[start:]).partition(END)[0]

    @cached_property
    def vocabulary(self):
        tokenizer = self.prompter.tokenizer
        return load_vocabulary(GrammarSetup(pack(tokenizer.files), tokenizer.vocab_size, [tokenizer.token_id(END)]))

    def matcher(self, layout=None, **rules):
        tokenizer = self.prompter.tokenizer
        lark = Lark(tokenizer, special_token_ids(self.vocabulary), tokenizer.eos_token_ids)
        expression = answer_expression(lark, layout or self.layout(), AnswerRules(**rules))
        matcher = compile_source(self.vocabulary, lark.source(expression))
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, matcher, text):
        matcher = matcher.deep_copy()
        [tokens] = self.prompter.tokenizer.encode([text], add_special_tokens=False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def walk(writer, matcher, seed, most_tokens=400):
    """A random answer, or None if it does not end in time. It favours what ends strings and calls."""
    rng, matcher, tokens, tokenizer = random.Random(seed), matcher.deep_copy(), [], writer.prompter.tokenizer
    closing = [tokenizer.token_id(each) for each in "\"'}])"] + sorted(tokenizer.special_token_ids)
    while len(tokens) < most_tokens:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        endings = [token for token in closing if mask[token]]
        token = rng.choice(endings if endings and rng.random() < 0.4 else np.flatnonzero(mask).tolist())
        if token == tokenizer.token_id(END):
            return tokenizer.decode(tokens)
        matcher.consume_token(token)
        tokens.append(token)
    return None
