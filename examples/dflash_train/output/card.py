"""The model card of an exported drafter: what it is for, how well it does, and how to serve it.

The card belongs to its owner. Its front matter holds what `eval --drafter` reads back, and a checksum of each
line that describes the export. A later export rewrites those of them that the owner has left as they were.
"""

import json
import re
import shlex
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub.repocard import REGEX_YAML_BLOCK, RepoCard
from yaml import YAMLError

from dflash_train.config import RunConfig
from dflash_train.drafter.config import DrafterConfig
from dflash_train.errors import printable
from dflash_train.files import updating
from dflash_train.migrations import upgrade_card

NAME = "README.md"
# `eval` adds its results above this line, and leaves the rest of the card to its owner.
_RESULTS_END = "<!-- dflash-train eval adds its results above this line -->"
_UNMEASURED = "Not yet measured by decoding: `dflash-train eval` adds that here."
_SERVERS, _LLAMA_CPP = ("vllm", "sglang"), ("convert_target", "convert_drafter", "llama_server")
_OTHER_MASK = ". It has one kind of mask for all layers and this drafter has two, so it may accept less:"


def code(text: str) -> str:
    """`text` as a code span, in which Markdown means nothing."""
    text = printable(text).replace("\n", "\\n")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def data_names(files: Iterable[str]) -> str:
    """Without their folders, which are no business of a published card."""
    return ", ".join(code(Path(name).name if Path(name).is_absolute() else name) for name in files)


def serving_commands(
    target: str, template_args: Mapping[str, Any], block_size: int, flags: Sequence[str] = ()
) -> list[str]:
    """For vLLM and for SGLang, run in the drafter's folder."""
    mode = ["--default-chat-template-kwargs", _json(template_args)] if template_args else []
    mode += flags
    speculation = {
        "method": "dflash",
        "model": "./",
        "num_speculative_tokens": block_size - 1,
        "draft_sample_method": "probabilistic",
    }
    sglang = ["--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", "./"]
    sglang += ["--speculative-num-draft-tokens", str(block_size)]
    return [
        shlex.join(["vllm", "serve", target, *mode, "--speculative-config", _json(speculation)]),
        shlex.join(["sglang", "serve", "--model-path", target, *mode, *sglang]),
    ]


def llama_cpp_commands(template_args: Mapping[str, Any], block_size: int, template: str | None) -> list[str]:
    """Two conversions and the server, run in the drafter's folder."""
    convert, outtype = 'python "$LLAMA_CPP/convert_hf_to_gguf.py"', "--outtype q8_0"
    serve = ["llama-server", "-m", "target.gguf", "-md", "drafter.gguf", "--spec-type", "draft-dflash"]
    serve += ["--spec-draft-n-max", str(block_size - 1), "--jinja"]
    serve += ["--chat-template-kwargs", _json(template_args)] if template_args else []
    serve += ["--chat-template-file", template] if template else []
    return [
        f'{convert} "$TARGET" {outtype} --outfile target.gguf',
        f'{convert} . --target-model-dir "$TARGET" {outtype} --outfile drafter.gguf',
        shlex.join(serve),
    ]


def _own_lines(
    run: RunConfig, drafter: DrafterConfig, step: int, record: Mapping[str, Any], name: str | None
) -> dict[str, str]:
    target, arguments = run.target, run.data.template_args or {}
    kind = "DFlash 2 (vLLM 0.28 or SGLang 0.5.19, or later), " if drafter.dflash2 else ""
    shown = data_names([name or target.model]) if target.model else "a model with random weights"
    lines = {
        "target": f"- **Target:** {shown}",
        "arguments": f"- **Template arguments:** {code(_json(arguments)) if arguments else 'none'}",
        "data": f"- **Data:** {data_names(run.data.files) or f'built in ({run.data.builtin})'}",
        "training": f"- **Training:** {step:,} steps of {run.train.batch_size} samples",
        "shape": f"- **Shape:** {kind}{drafter.num_hidden_layers} layers, blocks of {drafter.block_size}",
        "estimate": "No held-out samples were scored at this step.",
    }
    if (proxy := record.get("held_out_acceptance")) is not None:
        lines["estimate"] = f"At random anchors of held-out samples, an estimate: {proxy:.2f} tokens a round."
    if target.model:
        template = target.chat_template and Path(target.chat_template).name
        flags = ["--trust-remote-code"] * target.trust_remote_code
        flags += ["--chat-template", template] if template else []
        commands = serving_commands(name or "TARGET", arguments, drafter.block_size, flags)
        commands += llama_cpp_commands(arguments, drafter.block_size, template)
        for slot, command in zip((*_SERVERS, *_LLAMA_CPP), commands, strict=True):
            lines[slot] = printable(command).replace("\n", "\\n")
        lines["llama_cpp"] = (
            "With a clone of llama.cpp in `$LLAMA_CPP`, and the target's files in `$TARGET`"
            + (_OTHER_MASK if drafter.is_causal is None else ":")
        )
    return lines


def _first_text(own: dict[str, str]) -> list[str]:
    lines = ["", "# DFlash drafter", ""]
    lines += [
        "A drafter for speculative decoding, trained with dflash-train. It works only beside its target.",
        "",
    ]
    lines += [own[name] for name in ("target", "arguments", "data", "training", "shape")]
    lines += ["", "## Acceptance", "", own["estimate"], "", _UNMEASURED, _RESULTS_END, ""]
    if "vllm" in own:
        lines += ["## Serving", "", "In this folder, with vLLM or with SGLang:", ""]
        lines += ["```sh", *(own[slot] for slot in _SERVERS), "```", ""]
        lines += [own["llama_cpp"], "", "```sh", *(own[slot] for slot in _LLAMA_CPP), "```", ""]
        lines += ["With other template arguments the target writes other text, and less is accepted.", ""]
    return lines


def _checksum(line: str) -> int:
    return zlib.crc32(line.encode(errors="backslashreplace"))


def read(folder: Path) -> str:
    return (folder / NAME).read_text("utf-8-sig", "surrogateescape") if (folder / NAME).exists() else ""


def _parsed(text: str) -> RepoCard:
    """Raises ValueError if the front matter is not valid."""
    try:
        return RepoCard(text if REGEX_YAML_BLOCK.match(text) else f"---\n{{}}\n---\n{text}")
    except (YAMLError, TypeError, RecursionError) as error:
        raise ValueError(str(error).partition("\n")[0]) from error


def _facts(card: RepoCard) -> dict[str, Any]:
    facts = card.data.get("dflash_train")
    return facts if isinstance(facts, dict) else {}


def stored_facts(folder: Path) -> dict[str, Any]:
    """What `updated` put in the front matter. Empty for a drafter from elsewhere."""
    try:
        return _facts(_parsed(read(folder)))
    except (OSError, ValueError):
        return {}


def updated(
    text: str, run: RunConfig, drafter: DrafterConfig, record: Mapping[str, Any], facts: Mapping[str, Any]
) -> str:
    """The card `text`, which may be empty, for the export that `facts` and its metrics `record` describe.

    Raises ValueError if its front matter is not valid.
    """
    card = _parsed(text)
    earlier, lines = _facts(card), card.text.split("\n")
    on_hub = run.target.hub_name
    named = card.data.get("base_model")
    if run.output.base_model or named is None or (on_hub and named == earlier.get("target")):
        named = card.data["base_model"] = run.output.base_model or on_hub
    name = named if isinstance(named, str) else on_hub
    own = _own_lines(run, drafter, facts["step"], record, name)
    if not earlier:
        lines = [*lines[: len(lines) - (not lines[-1])], *_first_text(own)]
    else:
        if not isinstance(checksums := earlier.get("lines"), dict):
            found, lines = upgrade_card(earlier, lines)
            checksums = {slot: _checksum(line) for slot, line in found.items()}
        new = {checksum: own.get(slot, "") for slot, checksum in checksums.items()}
        lines = [new.get(_checksum(line), line) for line in lines]
    card.text = "\n".join(lines)
    card.data["tags"] = card.data.get("tags") or ["dflash", "speculative-decoding"]
    card.data["dflash_train"] = {
        "target": on_hub or name,
        "template_args": run.data.template_args or {},
        "chat_template": run.target.chat_template and Path(run.target.chat_template).name,
        "date": run.data.date,
        **facts,
        "lines": {slot: _checksum(line) for slot, line in own.items()},
    }
    front = REGEX_YAML_BLOCK.match(text)
    comments = re.findall(r"^#.*\n", front[0] if front else "", re.MULTILINE)  # YAML would drop them.
    return str(card).replace("\n", "".join(["\n", *comments]), 1)


def label(facts: Mapping[str, Any]) -> str:
    """What a result is marked with, since it outlives the weights that it is about."""
    return f"Step {facts.get('step')}" + (f", weights {facts['weights']}" if facts.get("weights") else "")


def add_result(folder: Path, setup: str, result: str) -> bool:
    """Adds a line to a card of ours, in place of any for the same `setup`. False if there is no such card."""
    if f"\n{_RESULTS_END}" not in read(folder):
        return False
    with updating(folder) as staging:
        before, found, after = read(folder).partition(f"\n{_RESULTS_END}")
        same = re.compile(
            re.escape(f"- {setup}: ") + r"(acceptance length|\*\*FAULT).* in `dflash-train eval`\."
        )
        kept = [line for line in before.split("\n") if line != _UNMEASURED and not same.fullmatch(line)]
        write(staging, "\n".join([*kept, f"- {setup}: {result}"]) + found + after)
    return True


def write(folder: Path, text: str) -> None:
    (folder / NAME).write_text(text, "utf-8", "surrogateescape")


def _json(value: Any) -> str:
    return json.dumps(value, default=str)
