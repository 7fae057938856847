"""Agent frameworks on real weights, with their default APIs. `test_agents.py` runs these with only loopback."""

import asyncio

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from tests.api.agents import MESSAGES, RESPONSES, anthropic_client
from tests.checkpoints import AGENT_MODEL
from tests.features import CHAT
from tests.servers import up, wait_until
from tests.system.loopback import require_loopback_only

QUESTION = "What is the temperature in Oslo?"
PAGE_TOKENS = 16


@pytest.fixture(scope="module")
def server():
    require_loopback_only("an agent")
    with up(AGENT_MODEL, "--handoff=auto", "--context-length=4096") as router, pytest.MonkeyPatch.context() as patch:
        for name, value in {"OPENAI_BASE_URL": f"{router.url}/v1", "ANTHROPIC_BASE_URL": router.url}.items():
            patch.setenv(name, value)
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            patch.setenv(name, "unused")
        agents.set_tracing_disabled(True)
        yield router


@pytest.fixture(scope="module")
def runner(server):
    """The frameworks keep connections between runs, which belong to one event loop."""
    with asyncio.Runner() as shared:
        yield shared


@pytest.fixture
def tool(server, request):
    """The test must have called it for Oslo, and used its `route`."""
    cities, log_chars = [], len(server.log)

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        cities.append(city)
        return "17 degrees Celsius"

    yield get_temperature
    assert cities == ["Oslo"]
    wait_until(lambda: f" {request.node.callspec.params['route']}: 200" in server.log[log_chars:])


@pytest.mark.parametrize("route", [RESPONSES])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_openai_agents_sdk(runner, tool, route, is_streamed):
    settings = agents.ModelSettings(temperature=0)
    agent = agents.Agent(name="Weather", model="default", model_settings=settings, tools=[agents.function_tool(tool)])

    async def run():
        if not is_streamed:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result

    assert "17" in runner.run(run()).final_output


@pytest.mark.parametrize(("provider", "route"), [("openai", RESPONSES), ("anthropic", MESSAGES)])
def test_pydantic_ai(runner, tool, provider, route):
    settings = {"extra_body": {"min_p": 1}}  # greedy; it drops temperature for Anthropic
    agent = pydantic_ai.Agent(f"{provider}:{AGENT_MODEL}", tools=[tool], model_settings=settings)
    assert "17" in runner.run(agent.run(QUESTION)).output


@pytest.mark.parametrize(("kind", "route"), [(ChatOpenAI, CHAT), (ChatAnthropic, MESSAGES)])
def test_langchain(tool, kind, route):
    agent = create_agent(kind(model=AGENT_MODEL, temperature=0), [tool])
    assert "17" in agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text


@pytest.mark.parametrize(
    ("kind", "options"), [(ChatOpenAI, {}), (ChatOpenAI, {"use_responses_api": True}), (ChatAnthropic, {})]
)
def test_langchain_recognises_a_prompt_over_the_context(server, kind, options):
    with pytest.raises(ContextOverflowError):
        kind(model=AGENT_MODEL, **options).invoke("word " * 5000)


def test_each_turn_of_an_agent_computes_only_what_is_new(server):
    """Answers count as cached too, since the template writes each call as the model did."""
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"name": "get_temperature", "description": "The temperature in a city.", "input_schema": schema}]
    client, messages, known_tokens, calls = anthropic_client(server), [], 0, 0
    cities = iter(["Oslo", "Lima", "Cairo", "Perth", "Quito"] * 2)
    for turn in range(10):
        uses = [block for block in messages[-1]["content"] if block.type == "tool_use"] if messages else []
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": f"{turn} degrees"} for use in uses]
        messages.append({"role": "user", "content": results or f"What is the temperature in {next(cities)}?"})
        system = f"x-anthropic-billing-header: cch={turn};\nUse the tool."
        reply = client.messages.create(
            model="default", system=system, messages=messages, tools=tools, max_tokens=80, extra_body={"temperature": 0}
        )
        usage, calls = reply.usage, calls + len(uses)
        assert usage.cache_read_input_tokens >= known_tokens - PAGE_TOKENS
        known_tokens = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
        messages.append({"role": "assistant", "content": reply.content})
    assert calls >= 3
