"""The model card of an exported drafter: what it is for, how well it does, and how to serve it.

Its front matter holds the target and the template arguments, which `eval --drafter` reads back.
"""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from dflash_train.config import RunConfig
from dflash_train.drafter.config import DrafterConfig
from dflash_train.errors import printable
from dflash_train.files import write_atomically

NAME = "README.md"
# `eval` adds its results above this line, and leaves the rest of the card to its owner.
_RESULTS_END = "<!-- dflash-train eval adds its results above this line -->"
_UNMEASURED = "Not yet measured by decoding: `dflash-train eval` adds that here.\n"


def code(text: str) -> str:
    """`text` as a code span, in which Markdown means nothing."""
    text = printable(text).replace("\n", "\\n")
    fence = _backticks(text, least=1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def data_names(files: Iterable[str]) -> str:
    """Without their folders, which are no business of a published card."""
    return ", ".join(code(Path(name).name if Path(name).is_absolute() else name) for name in files)


def serving_commands(target: str, template_args: Mapping[str, Any], block_size: int) -> list[str]:
    """For vLLM and for SGLang, run in the drafter's folder."""
    mode = ["--default-chat-template-kwargs", _json(template_args)] if template_args else []
    speculation = {"method": "dflash", "model": "./", "num_speculative_tokens": block_size - 1}
    sglang = ["--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", "./"]
    sglang += ["--speculative-num-draft-tokens", str(block_size)]
    return [
        shlex.join(["vllm", "serve", target, *mode, "--speculative-config", _json(speculation)]),
        shlex.join(["sglang", "serve", "--model-path", target, *mode, *sglang]),
    ]


def describe(run: RunConfig, drafter: DrafterConfig, step: int, record: Mapping[str, Any]) -> str:
    """The card of `run` after `step`, whose line in the metrics is `record`."""
    target, arguments = run.target.model, run.data.template_args or {}
    stored = {"target": target, "template_args": arguments, "date": run.data.date, "step": step}
    on_hub = target is not None and not Path(target).is_absolute()
    data = ModelCardData(
        base_model=target if on_hub else None, tags=["dflash", "speculative-decoding"], dflash_train=stored
    )
    lines = ["---", data.to_yaml(), "---", "", "# DFlash drafter", ""]
    lines += [
        "A drafter for speculative decoding, trained with dflash-train. It works only beside its target.",
        "",
    ]
    kind = "DFlash 2 (vLLM 0.28 or SGLang 0.5.19, or later), " if drafter.dflash2 else ""
    facts = {
        "Target": code(target) if target else "a model with random weights",
        "Template arguments": code(_json(arguments)) if arguments else "none",
        "Data": data_names(run.data.files) or f"built in ({run.data.builtin})",
        "Training": f"{step:,} steps of {run.train.batch_size} samples",
        "Shape": f"{kind}{drafter.num_hidden_layers} layers, blocks of {drafter.block_size}",
    }
    lines += [f"- **{name}:** {value}" for name, value in facts.items()]
    lines += ["", "## Acceptance", ""]
    if (proxy := record.get("held_out_acceptance")) is not None:
        lines += [f"At random anchors of held-out samples, an estimate: {proxy:.2f} tokens a round.", ""]
    lines += [_UNMEASURED + _RESULTS_END]
    if target:
        commands = printable("\n".join(serving_commands(target, arguments, drafter.block_size)))
        fence = _backticks(commands, least=3)
        lines += [
            "",
            "## Serving",
            "",
            "In this folder, with vLLM or with SGLang:",
            "",
            f"{fence}sh",
            commands,
            fence,
        ]
        lines += ["", "With other template arguments the target writes other text, and less is accepted."]
    return "\n".join(lines) + "\n"


def stored_facts(folder: Path) -> dict[str, Any]:
    """What `describe` put in the front matter. Empty for a drafter from elsewhere."""
    try:
        return dict(ModelCard.load(folder / NAME).data.get("dflash_train"))
    except (OSError, ValueError, TypeError):
        return {}


def add_result(folder: Path, setup: str, result: str) -> bool:
    """Adds a line to a card of ours, in place of any for the same `setup`. False if there is no such card."""
    path = folder / NAME
    text = path.read_text("utf-8", "surrogateescape") if path.is_file() else ""
    before, found, after = text.partition(f"\n{_RESULTS_END}")
    if found:
        kept = [
            line
            for line in before.split("\n")
            if line != _UNMEASURED.strip() and not line.startswith(f"- {setup}:")
        ]
        text = "\n".join([*kept, f"- {setup}: {result}"]) + found + after
        write_atomically(path, text.encode(errors="surrogateescape"))
    return bool(found)


def _json(value: Any) -> str:
    return json.dumps(value, default=str)
