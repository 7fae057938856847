"""A trainer as rank 0 of a group, made as SGLang's trainers make it: `python -m tests.trainer PORT SIZE`.

For each line of input, a JSON list of a safetensors file and some of its names, it broadcasts those tensors.
"""

import json
import os
import socket
import sys
from datetime import timedelta

from safetensors.torch import load_file
from torch import distributed
from torch.distributed import distributed_c10d

NAME, TIMEOUT = "weight_update_group", timedelta(seconds=100)

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    port, size = map(int, sys.argv[1:])
    listener = socket.create_server(("127.0.0.1", port))  # the store's own would listen on every interface
    store = distributed.TCPStore("127.0.0.1", port, size, True, TIMEOUT, master_listen_fd=listener.detach())
    group, _ = distributed_c10d._new_process_group_helper(
        size, 0, [], "gloo", distributed.PrefixStore(NAME, store), group_name=NAME, timeout=TIMEOUT
    )
    distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    for line in sys.stdin:
        path, names = json.loads(line)
        tensors = load_file(path)
        for name in names:
            distributed.broadcast(tensors[name], src=0, group=group)
