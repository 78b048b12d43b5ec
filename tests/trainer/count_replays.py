"""``dflash-train``, which then prints how many CUDA graphs each thread replayed."""

import json
import sys
import threading
from collections import Counter

import torch

from dflash_train import cli

if __name__ == "__main__":
    threads, replay = [], torch.cuda.CUDAGraph.replay

    def counted(graph):
        threads.append(threading.current_thread().name)
        replay(graph)

    torch.cuda.CUDAGraph.replay = counted
    status = cli.main()
    print(json.dumps({"replays": Counter(threads)}))
    sys.exit(status)
