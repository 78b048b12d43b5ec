"""``dflash-train`` with its helpers on any device. It prints how many graphs the compiler's cache had."""

import json
import sys

from torch._dynamo.utils import counters

from dflash_train import cli
from dflash_train.training import rehearsal

if __name__ == "__main__":
    rehearsal.pays = lambda *arguments: True
    status = cli.main()
    print(json.dumps({kind: counters["aot_autograd"][f"autograd_cache_{kind}"] for kind in ("hit", "miss")}))
    sys.exit(status)
