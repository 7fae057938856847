"""Workers on the nodes of a Ray cluster. Ray schedules them and reports their loss, and carries no request or KV."""

import os

# Ray reads these as it is imported.
os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or it drops workers' log lines that differ only in their numbers
os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")  # Baton reports a lack of resources itself, with a remedy
