"""Prefill-decode disaggregation: how a prompt's KV is handed off from a prefill worker to a decode worker.

Both get the same request, in either order, and find each other by its `bootstrap_room`.

    decode                                     prefill
    Join      "I have the request"      --->
                                        <---   Ready     "so have I"
    Reserve   "send from page n on"     --->             the request enters the scheduler
                                        <---   pages, each chunk's while the next is computed
                                        <---   Commit    the first token

Either side may send Cancel at any point. Decode takes pages only once prefill is known to have the request,
and prefill only once decode has them, after which it needs nothing more of decode. So no two requests can
each hold memory that the other waits for.
"""
