"""Waits that are woken by a notification."""

import asyncio

from baton.runtime.notifier import Notifier, wait_for_any


def test_a_condition_is_tested_only_at_first_and_after_each_notification():
    async def main():
        notifier, answers = Notifier(), [False, False, True]
        waiting = asyncio.create_task(notifier.wait_until(lambda: answers.pop(0)))
        for left in (2, 1):
            await asyncio.sleep(0.02)
            assert len(answers) == left
            notifier.notify()
        assert await asyncio.wait_for(waiting, 10)

    asyncio.run(main())


def test_a_condition_that_never_holds_times_out():
    assert asyncio.run(Notifier().wait_until(lambda: False, 0.01)) is False


def test_any_notifier_wakes_the_waiters_that_have_not_been_cancelled():
    async def main():
        first, second = Notifier(), Notifier()
        cancelled, kept = (asyncio.create_task(wait_for_any(first, second)) for _ in range(2))
        await asyncio.sleep(0)
        cancelled.cancel()
        second.notify()
        second.notify()
        await asyncio.wait_for(kept, 10)
        assert cancelled.cancelled()

    asyncio.run(main())
