"""Any history that the APIs accept, and what must hold of its prompt."""

import re

from hypothesis import strategies as st

from tests.text.saved_tokenizers import assistant, user

ARGUMENTS = ['{"text": "Oslo"}', "{}", "", "not json", "[1]", '"text"', '{"more": {"a": null}}']
IDS = [None, "", "call_1", "toolu_01A09q90qw90lq917835lq9", "a1b2c3d4e", "{name} é"]

_calls = st.builds(
    lambda call_id, arguments: {"id": call_id, "function": {"name": "get", "arguments": arguments}},
    *map(st.sampled_from, (IDS, ARGUMENTS)),
)
_messages = st.one_of(
    st.builds(user, st.just("@")),
    st.builds(dict, role=st.sampled_from(["system", "developer"]), content=st.just("@")),
    st.builds(assistant, st.sampled_from(["@", "", None]), reasoning=st.sampled_from([None, "Hm"])),
    st.builds(
        assistant,
        st.sampled_from(["Well", None]),
        reasoning=st.sampled_from([None, "Hm"]),
        tool_calls=st.lists(_calls, min_size=1, max_size=3),
    ),
    st.builds(dict, role=st.just("tool"), content=st.just("@"), tool_call_id=st.sampled_from(IDS)),
)
histories = st.lists(_messages, min_size=1, max_size=7).map(
    lambda messages: [
        each | {"content": f"said{at}"} if each["content"] == "@" else each for at, each in enumerate(messages)
    ]
)


def check_nothing_is_lost(messages, prompt):
    """Each text is there once, and each call is."""
    said = [each["content"] for each in messages if (each["content"] or "").startswith("said")]
    assert sorted(re.findall(r"said\d", prompt)) == said, prompt
    calls = [call for each in messages for call in each.get("tool_calls", ())]
    assert prompt.count("Oslo") == sum("Oslo" in call["function"]["arguments"] for call in calls), prompt


def agent_turns(count):
    """The growing history of an agent, at each point where it asks the model."""
    messages = [{"role": "system", "content": "Be brief."}, user("Begin")]
    for turn in range(count):
        yield list(messages)
        ids = [f"call_{turn}_{each}" for each in range(1 + turn % 2)]
        calls = [{"id": each, "function": {"name": "get", "arguments": '{"text": "Oslo"}'}} for each in ids]
        messages.append(assistant("", tool_calls=calls))
        messages += [{"role": "tool", "tool_call_id": each, "content": f"Result {each}"} for each in ids]
        if turn % 3 == 1:
            messages.append({"role": "developer", "content": "Time is short."})
        elif turn % 3 == 2:
            messages.append(user("Go on"))
