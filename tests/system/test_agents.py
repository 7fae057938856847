import pytest

from baton.checkpoint.checkpoint import open_checkpoint
from tests.checkpoints import AGENT_MODEL
from tests.system.loopback import pytest_with

pytestmark = pytest.mark.system


@pytest.mark.timeout(900)
def test_agent_frameworks_run_their_tool_loops():
    open_checkpoint(AGENT_MODEL)  # downloads it, which the namespace cannot
    pytest_with("agents", "tests/system/agent_loops.py")
