"""The settings of a run: their defaults, their checks, and how they are read from TOML.

Nothing here imports torch, so that a wrong key or value is refused at once.
"""

from dflash_train.config.checks import checked
from dflash_train.config.schema import (
    MOST_IN_A_BLOCK,
    USUAL_WINDOW,
    CompileMode,
    Count,
    DataConfig,
    Day,
    Fraction,
    JsonTable,
    Layers,
    LayerType,
    OutputConfig,
    RunConfig,
    RuntimeConfig,
    Settings,
    ShapeConfig,
    TargetConfig,
    TrainConfig,
    TwoOrMore,
)
from dflash_train.config.sources import (
    NEWEST_RECIPE,
    PRESET_FOLDER,
    Recipe,
    merge,
    names_in,
    parse_assignment,
    preset_names,
    read_preset,
    read_settings,
    recipe_defaults,
    shallow,
)
