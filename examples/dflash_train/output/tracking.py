"""A run's metrics in Weights & Biases, for ``output.wandb_project``, and nothing about the machine."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dflash_train.config import RunConfig
from dflash_train.errors import UserError
from dflash_train.output.folder import RunFolder
from dflash_train.output.metrics import Record

# By default wandb also sends the command line, the console, the code, the host and the installed packages.
_METRICS_ONLY: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "save_code": False,
    "host": "dflash-train",
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def import_wandb() -> Any:
    # Its reports of errors hold paths, and are sent in offline mode too.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb
    except ImportError:
        raise UserError('--wandb needs `pip install ".[dflash,wandb]"`; --wandb "" turns it off') from None
    return wandb


def public_settings(run: RunConfig) -> dict[str, Any]:
    """Those that can hold no path, and no text of the user's but the target's name on the Hub."""
    settings = run.to_settings()
    del settings["drafter"]["init_from"]
    return {
        "target": run.output.base_model or run.target.hub_name,
        "data": {"max_length": run.data.max_length},
        **{table: settings[table] for table in ("drafter", "train", "runtime")},
    }


@contextmanager
def tracking(run: RunConfig, folder: RunFolder, after: int, tell: Callable[[str], None]) -> Iterator[Any]:
    """Yield a function that logs a record. Once the run has begun, no failure of wandb's stops it.

    wandb cannot take back the steps that a resumed run makes again, so each start is a run of one group.
    """
    wandb, name = import_wandb(), Path(os.path.abspath(folder.path)).name
    try:
        tracked = wandb.init(
            project=run.output.wandb_project,
            group=name,
            name=f"{name} from step {after + 1}" if after else name,
            dir=folder.path,
            config=public_settings(run),
            reinit="create_new",
            settings=wandb.Settings(**_METRICS_ONLY),
        )
    except (wandb.Error, ValueError) as error:
        raise UserError(
            f"cannot log to Weights & Biases ({error}). WANDB_MODE=offline logs without a connection"
        ) from error
    works, status = True, 1

    def attempt(call: Callable[..., object], *arguments: Any, **options: Any) -> bool:
        try:
            call(*arguments, **options)
        except Exception as error:  # Its service is another process, whose end can raise anything here.
            tell(f"Warning: Weights & Biases has failed ({error!r}); {folder.metrics} has every step.")
            return False
        return True

    def log(record: Record) -> None:
        nonlocal works
        values = {key: value for key, value in record.items() if key != "step"}
        works = works and attempt(tracked.log, values, step=record["step"], commit=True)

    try:
        yield log
        status = 0
    finally:
        attempt(tracked.finish, exit_code=status)
