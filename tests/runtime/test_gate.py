"""Holding requests back, with a cap and a deadline."""

import asyncio

import pytest

from baton.errors import RequestError
from baton.runtime.gate import Gate


def test_requests_are_held_up_to_the_cap_and_pass_in_order():
    async def main():
        gate, passed = Gate(10, "too long", max_held=3), []

        async def enter(name, requests):
            await gate.wait_until_open(requests)
            passed.append(name)

        with gate.closed():
            held = asyncio.gather(enter("first", 2), enter("second", 1))
            await asyncio.sleep(0.01)
            assert (gate.held_requests, passed) == (3, [])
            with pytest.raises(RequestError, match="3 requests are waiting"):
                await gate.wait_until_open()
        await held
        assert (gate.held_requests, passed) == (0, ["first", "second"])

    asyncio.run(main())


def test_a_request_that_is_held_too_long_gets_a_503():
    gate = Gate(0.01, "too long")
    with gate.closed(), pytest.raises(RequestError, match="too long") as caught:
        asyncio.run(gate.wait_until_open())
    assert (caught.value.status, gate.held_requests) == (503, 0)
