import pytest

from tests.servers import Endpoint, serve, up


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    from tests.api.agents import write_model

    return write_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def agent_router(agent_model):
    from tests.api.agents import FLAGS

    with up(agent_model, *FLAGS) as server:
        yield server


@pytest.fixture(scope="session", params=[serve, up])
def keyed_agent_server(request, agent_model):
    from tests.api.agents import FLAGS

    flags = ("--api-key=alice,bob", "--max-stored-responses=3", "--stored-response-timeout=3")
    with request.param(agent_model, *FLAGS, *flags, "--allowed-origins=https://app.example") as server:
        yield Endpoint(server.url, "alice")
