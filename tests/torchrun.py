"""`torchrun`, listening on loopback alone. Its own store would bind every address, so it is handed one that is open."""

import os
import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
