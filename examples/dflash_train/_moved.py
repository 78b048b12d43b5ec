"""Keeps the module names of release 0.1 importable. Each is the very module that has taken its place."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "dflash_train.checkpoint": "dflash_train.output.checkpoint",
    "dflash_train.compiling": "dflash_train.devices.compiling",
    "dflash_train.corpus": "dflash_train.data.corpus",
    "dflash_train.display": "dflash_train.output.display",
    "dflash_train.distributed": "dflash_train.devices.processes",
    "dflash_train.metrics": "dflash_train.output.metrics",
    "dflash_train.preflight": "dflash_train.pipeline.preflight",
    "dflash_train.replica": "dflash_train.drafter.replica",
    "dflash_train.run_folder": "dflash_train.output.folder",
    "dflash_train.schedule": "dflash_train.data.schedule",
    "dflash_train.session": "dflash_train.pipeline.run",
    "dflash_train.trainer": "dflash_train.pipeline.steps",
}


class _Aliases(MetaPathFinder, Loader):
    """Resolves an old name only when it is imported, since most of these modules import torch."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever `sys.modules` holds once the loader has run.
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def keep_importable() -> None:
    sys.meta_path.append(_Aliases())
