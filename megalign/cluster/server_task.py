"""Start one of a node's vLLM or SGLang servers, on its own GPUs and port.

Arguments: the program, the node's first port, the GPUs of a server, and its flags. The server's image has no megalign,
so a job's script holds a copy of this file.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    program, port, size, *flags = sys.argv[1:]
    task, token = int(os.environ["SLURM_LOCALID"]), os.environ["MEGALIGN_TOKEN"]
    places = range(task * int(size), (task + 1) * int(size))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.split(",")[each] if gpus else str(each) for each in places)
    # A server makes ranks of its own, and must not take these, which Pyxis may have set for the whole step.
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(name, None)
    flags += ["--host", os.environ["SLURMD_NODENAME"], "--port", str(int(port) + task)]
    if program == "vllm":
        os.environ.update(VLLM_SERVER_DEV_MODE="1", VLLM_API_KEY=token)
        os.execvp("vllm", ["vllm", "serve", *flags])
    # SGLang takes its keys only as flags. Added here, they are on no command line that another user can read.
    sys.argv = ["sglang", *flags, "--api-key", token, "--admin-api-key", token]
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
