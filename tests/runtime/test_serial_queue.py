"""Admin operations run one at a time, and each to its end."""

import asyncio
from functools import partial

import pytest

from baton.errors import RequestError
from baton.runtime.serial_queue import SerialQueue


def test_work_outlives_its_caller_and_a_full_queue_refuses():
    async def main():
        queue, may_end, log = SerialQueue(max_pending=2, full_status=503), asyncio.Event(), []

        async def work(name):
            log.append(f"begin {name}")
            await may_end.wait()
            log.append(f"end {name}")
            return name

        def run(name):
            return queue.run(partial(work, name), cleanup=partial(log.append, f"clean {name}"))

        first, second = asyncio.create_task(run("a")), asyncio.create_task(run("b"))
        await asyncio.sleep(0.01)
        first.cancel()
        with pytest.raises(RequestError, match="2 admin calls are waiting") as caught:
            await run("c")
        assert caught.value.status == 503
        may_end.set()
        assert await second == "b"
        assert [line for line in log if "clean" not in line] == ["begin a", "end a", "begin b", "end b"]
        assert [line for line in log if "clean" in line] == ["clean c", "clean a", "clean b"]

    asyncio.run(main())


def test_a_failure_reaches_its_caller_and_the_queue_goes_on():
    async def fail():
        raise RequestError("no such folder")

    async def main():
        queue = SerialQueue()
        with pytest.raises(RequestError, match="no such folder"):
            await queue.run(fail)
        assert await queue.run(partial(asyncio.sleep, 0, "done")) == "done"

    asyncio.run(main())
