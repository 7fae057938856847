"""The processes of one worker.

Rank 0 lives in the worker's own process, the leader, which alone has schedulers. The others follow: each runs the
plans that it is sent and moves its own part of the pages, and decides nothing. The leader calls a `Rank` and its
`Mover` in the same way whether they are its own or a follower's. So a worker with one rank is no special case.
"""
