import pytest
from transformers import AutoTokenizer

from baton.errors import RequestError
from tests.text.saved_tokenizers import Prompter, assistant, byte_level, reference_ids, user, write_folder

pytestmark = pytest.mark.fast

MESSAGES = [user("{{ 7 * 7 }} <b>é</b>"), assistant("Yes? ", reasoning_content="Hm"), user("Go on")]


def folder_with(source, folder):
    return write_folder(folder, {"tokenizer.json": byte_level(), "chat_template.jinja": source})


def test_the_models_template_gives_transformers_tokens(tokenizer):
    ours, theirs = Prompter(tokenizer.files.path), AutoTokenizer.from_pretrained(tokenizer.files.path)
    assert ours.ids(MESSAGES) == reference_ids(theirs, MESSAGES)
    continued = {"messages": MESSAGES[:2], "continue_final_message": True}
    assert ours.ids(**continued) == reference_ids(theirs, **continued)


@pytest.mark.parametrize(
    "source",
    [
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ messages[0].content | tojson }}{% endgeneration %}{{ x }}",
        "{{ messages[0] | tojson(true, 2, (';', '='), true) }}{{ documents is none }}{{ messages[1].thinking }}",
        "{% macro twice(x) %}{{ x * 2 }}{{ none }}{% endmacro %}{% set a, b = 2 ** 3, 'b' %}{{ twice(a) ~ twice(b) }}",
        "{% for each in messages if each.role == 'user' %}{{ loop.length }}{% break %}{% else %}none{% endfor %}",
    ],
)
def test_the_helpers_that_templates_expect(tmp_path, source):
    folder = folder_with(source, tmp_path)
    assert Prompter(folder).ids(MESSAGES) == reference_ids(AutoTokenizer.from_pretrained(folder), MESSAGES)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_refuses_or_leaves_its_sandbox_fails_the_request(tmp_path, source, reason):
    with pytest.raises(RequestError, match=reason):
        Prompter(folder_with(source, tmp_path)).ids(MESSAGES)
