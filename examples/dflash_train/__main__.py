"""``python -m dflash_train``."""

import sys

from dflash_train.cli import main

if __name__ == "__main__":
    sys.exit(main())
