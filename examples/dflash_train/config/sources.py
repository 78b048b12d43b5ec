"""Where settings come from: a recipe, a preset, a file and flags, each laid over the one before."""

import os
import tomllib
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from dflash_train import hub
from dflash_train.config.checks import checked
from dflash_train.config.schema import RunConfig, Settings
from dflash_train.errors import UserError, nearest

PRESET_FOLDER = Path(__file__).parents[1] / "presets"

#: A set of defaults that never changes, so that stored settings keep their meaning. 1 is the DFlash paper's.
Recipe = Literal[1, 2, 3]
NEWEST_RECIPE = 3
_LONGEST_FILE, _DEEPEST = 1_000_000, 32

#: What each recipe changes in the one before. The defaults of `RunConfig` are recipe 1's.
_CHANGES: dict[int, Settings] = {
    2: {"drafter": {"architecture": "dflash2"}, "train": {"slot_weights": "dpace", "optimiser": "muon"}},
    3: {"drafter": {"layer_type": "sliding_attention", "sliding_window": None, "two_way": True}},
}
# A recipe leaves the key on the left alone if the one on the right is given, which it would override.
_YIELDS_TO = {
    "drafter.architecture": "drafter.init_from",
    "drafter.two_way": "drafter.layer_types",
    "drafter.sliding_window": "drafter.layer_types",
    "train.slot_weights": "train.gamma",
}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESET_FOLDER.glob("*.toml"))


def read_preset(name: str, recipe: int | None = None, given: Collection[str] = ()) -> Settings:
    """As `read_settings`, for a preset."""
    return read_settings(_preset_file(name), recipe, given)


def _preset_file(name: str) -> Path:
    if name not in preset_names():
        raise UserError(f"there is no preset {name!r}; the presets are {', '.join(preset_names())}")
    return PRESET_FOLDER / f"{name}.toml"


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_FILE + 1)
        if len(text) > _LONGEST_FILE:
            raise ValueError(f"it has more than {_LONGEST_FILE:,} characters")
        return dict(shallow(tomllib.loads, text))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the config {path}: {error}") from error


def shallow(parse: Callable[[str], Any], text: str) -> Any:
    """What `parse` makes of a setting's `text`. Raises ValueError if that is nested absurdly."""
    with suppress(RecursionError):
        level = [value := parse(text)]
        for _ in range(_DEEPEST):
            inner = (
                item.values() if isinstance(item, dict) else item
                for item in level
                if isinstance(item, dict | list)
            )
            if not (level := list(chain.from_iterable(inner))):
                return value
    raise ValueError(f"it is nested more than {_DEEPEST} deep")


def read_settings(path: Path, recipe: int | None = None, given: Collection[str] = ()) -> Settings:
    """Read a TOML file, on top of its ``preset``.

    The recipe is `recipe`, else the file's own, else its preset's, else the newest.
    `given` names the settings, as ``table.key``, that will be laid over it.
    """
    settings = _read(path)
    preset = settings.pop("preset", None)
    own_recipe = checked("recipe", settings.pop("recipe", None), Recipe | None)
    since = {n: checked(f"recipe-{n}", settings.pop(f"recipe-{n}", {}), dict[str, Any]) for n in _CHANGES}
    lay = partial(merge, relative_to=path.parent)
    inherited: int = NEWEST_RECIPE if preset is None else _read(_preset_file(preset))["recipe"]
    recipe = recipe or own_recipe or inherited
    given = {*given, *names_in(lay({}, settings))}
    base = recipe_defaults(recipe, given) if preset is None else read_preset(preset, recipe, given)
    return reduce(lay, [settings, *(tables for n, tables in since.items() if n <= recipe)], base)


def recipe_defaults(recipe: int, given: Collection[str] = ()) -> Settings:
    """Where `recipe` departs from the defaults of `RunConfig`."""
    changed: Settings = reduce(merge, (changes for n, changes in _CHANGES.items() if n <= recipe), {})
    return {
        table: {key: value for key, value in values.items() if _YIELDS_TO.get(f"{table}.{key}") not in given}
        for table, values in changed.items()
    }


def names_in(settings: Settings) -> list[str]:
    return [f"{table}.{key}" for table, values in settings.items() for key in values]


def parse_assignment(text: str) -> Settings:
    """Turn ``table.key=value`` into settings. The value is TOML, or else a bare string."""
    name, equals, value = text.partition("=")
    section, dot, key = name.strip().partition(".")
    if not (equals and dot):
        raise UserError(f"--set takes TABLE.KEY=VALUE, such as train.batch_size=8, not {text!r}")
    try:
        return {section: {key: shallow(tomllib.loads, f"value = {value}")["value"]}}
    except tomllib.TOMLDecodeError:
        return {section: {key: value}}
    except ValueError as error:
        raise UserError(f"--set {name}: {error}") from None


def merge(base: Settings, changes: Mapping[str, Any], *, relative_to: Path = Path()) -> Settings:
    """`base` with `changes` laid over it. Paths become absolute, so that a run resumes from any folder."""
    tables = list(typing.get_type_hints(RunConfig))
    merged = {name: dict(table) for name, table in base.items()}
    for name, table in changes.items():
        if name not in tables:
            raise UserError(f"unknown setting {name}; {nearest(name, tables)}")
        if not isinstance(table, Mapping):
            raise UserError(f"{name} must be a table, [{name}], not {table!r}")
        for key, value in table.items():
            if (replaced := _REPLACES.get(f"{name}.{key}")) and replaced not in table:
                merged.get(name, {}).pop(replaced, None)
            merged.setdefault(name, {})[key] = _absolute(f"{name}.{key}", value, relative_to)
    return merged


# Setting the key on the left drops an inherited value of the one on the right.
_REPLACES = {
    "target.model": "random",
    "target.random": "model",
    "data.files": "builtin",
    "data.builtin": "files",
    "train.epochs": "max_steps",
    "drafter.layers": "layer_types",
    "drafter.layer_type": "layer_types",
}
_PATHS = {"data.files", "data.held_out_files", "data.cache_dir", "drafter.init_from", "target.chat_template"}


def _absolute(name: str, value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_absolute(name, item, folder) for item in value]
    if isinstance(value, str) and (name in _PATHS or name == "target.model"):
        if not value:
            raise UserError(f"{name} is empty")
        if name.endswith("files") and hub.is_dataset_name(value, folder):
            return value
        path = os.path.abspath(folder / os.path.expanduser(value))
        if name in _PATHS or os.path.isdir(path):
            return path
        if value.startswith((".", "/", "~")):  # No Hugging Face id looks like this.
            raise UserError(f"{name}: there is no folder {path}")
    return value
