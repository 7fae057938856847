import asyncio
import signal
import time

import pytest

from baton.runtime.subprocesses import send_signal

pytestmark = pytest.mark.fast


def test_a_process_that_is_signalled_as_it_ends_keeps_its_status(caplog):
    async def status():
        process = await asyncio.create_subprocess_exec("sleep", "60")
        deadline_s = time.monotonic() + 0.02
        send_signal(process, signal.SIGKILL)
        while time.monotonic() < deadline_s:
            send_signal(process, signal.SIGKILL)
        await process.wait()
        send_signal(process, signal.SIGKILL)
        return process.returncode

    assert {asyncio.run(status()) for _ in range(20)} == {-signal.SIGKILL}
    assert not caplog.records
