"""The processes of one worker, for tensor, pipeline, expert and data parallelism.

Rank 0 runs in the worker's own process, the leader, which alone has schedulers. Every other rank is a follower: it runs
the step plans that it is sent, transfers its own shard of the KV pages, and decides nothing. The leader calls a local
`Rank` and an RPC proxy of a remote one in the same way, so a worker with one rank is no special case.
"""
