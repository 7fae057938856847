import pytest

from baton.core.handoff.receiver import HandoffReceiver
from baton.core.pages import Lease, OwnershipError, PagePool
from tests.simulator.scenario import run_scenario

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("first_seed", [0, *(pytest.param(seed, marks=pytest.mark.system) for seed in (300, 600))])
def test_no_wrong_token_leak_or_hang(first_seed):
    retractions = loaded_pages = drafted = accepted = 0
    for seed in range(first_seed, first_seed + 300):
        try:
            cluster = run_scenario(seed)
        except Exception as error:
            error.add_note(f"replay with run_scenario({seed})")
            raise
        retractions += sum(worker.core.stats().retractions for worker in cluster.workers)
        drafted += sum(worker.core.stats().drafted_tokens for worker in cluster.workers)
        accepted += sum(worker.core.stats().accepted_tokens for worker in cluster.workers)
        loaded_pages += cluster.store.loaded_pages
    assert retractions > 0 and loaded_pages > 0 and drafted > accepted > 1000


def test_the_ownership_check_catches_a_hold_that_is_not_counted(monkeypatch):
    monkeypatch.setattr(Lease, "hold", lambda lease: lease)
    with pytest.raises(OwnershipError):
        run_scenario(0)


@pytest.mark.system
def test_answers_show_a_page_freed_while_a_peer_may_still_write_it(monkeypatch):
    forget, close = HandoffReceiver._forget, HandoffReceiver.region_closed

    def forget_and_free_early(receiver, handoff):
        forget(receiver, handoff)
        if handoff.transfer in receiver._regions:
            close(receiver, handoff.transfer)

    monkeypatch.setattr(HandoffReceiver, "_forget", forget_and_free_early)
    monkeypatch.setattr(HandoffReceiver, "region_closed", lambda receiver, transfer: None)
    with pytest.raises(AssertionError, match=r"^a wrong token"):
        for seed in range(5000):
            run_scenario(seed)


def test_the_store_shows_a_page_reused_while_it_is_being_saved(monkeypatch):
    for method in ("pin", "unpin", "check"):
        monkeypatch.setattr(PagePool, method, lambda *arguments: None)
    with pytest.raises(AssertionError, match=r"^a key has two values"):
        for seed in range(5000):
            try:
                run_scenario(seed)
            except AssertionError as error:
                if not str(error).startswith("a wrong token"):  # the same fault, seen by a client first
                    raise
