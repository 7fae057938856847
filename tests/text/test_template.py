import pytest
from transformers import AutoTokenizer

from baton.errors import RequestError
from baton.text.template import ChatTemplate

MESSAGES = [
    {"role": "user", "content": "{{ 7 * 7 }} <b>é</b>"},
    {"role": "assistant", "content": "Yes?"},
    {"role": "user", "content": "Go on"},
]


def template_of(source, folder, tokenizer):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder, tokenizer)


def test_the_models_template_gives_transformers_tokens(tokenizer):
    folder = tokenizer.path.parent
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, add_generation_prompt=True)
    text = ChatTemplate(folder, tokenizer).render(MESSAGES)
    assert tokenizer.encode([text], add_special_tokens=False) == [expected["input_ids"]]


def test_the_helpers_that_templates_expect(tmp_path, tokenizer):
    source = "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}{{ eos_token }}"
    assert template_of(source, tmp_path, tokenizer).render(MESSAGES) == '"{{ 7 * 7 }} <b>é</b>"<|im_end|>'


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_refuses_or_leaves_its_sandbox_fails_the_request(tmp_path, tokenizer, source, reason):
    with pytest.raises(RequestError, match=reason):
        template_of(source, tmp_path, tokenizer).render(MESSAGES)
