"""Whether samples are what is served, for every chat template in some folders.

    pip install --no-deps --target /tmp/trl trl
    python benchmarks/data/templates.py /tmp/trl/trl/chat_templates

Each template gets a tokenizer of single bytes and its own tags, and is tried with thinking on and off if it
has that switch. Before each trained answer of two turns must stand the ids that `apply_chat_template` gives
for the prompt. An answer from `regenerate` must hold its own ids, and one given as text must hold that text.
"""

import argparse
import re
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import jinja2
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dflash_train.data.chat.templating import ChatFormat
from dflash_train.data.rules import Rules
from dflash_train.errors import BadRecord, UserError


def tokenizer_for(source):
    """With tokens of two characters, by which a text can be spelt in two ways or merge with its prompt."""
    pairs = [("Ġ", "Y"), ("Ċ", "Ċ"), ("e", "s")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, pairs))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", *re.findall(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]", source)}))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def trained_answers(chat, messages):
    for ids, mask in chat.encode(chat.render(Rules().conversation({"messages": messages}), 1 << 20)):
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            yield ids[:start].tolist(), ids[start:end].tolist()


def served(tokenizer, messages, arguments):
    """A server gives text as a list of parts to a template that needs it so."""
    for form in (lambda text: text, lambda text: [{"type": "text", "text": text}]):
        with suppress(jinja2.UndefinedError):
            given = [message | {"content": form(message["content"])} for message in messages]
            ids = tokenizer.apply_chat_template(given, add_generation_prompt=True, **arguments)["input_ids"]
            if "Well?" in tokenizer.decode(ids):
                return ids
    return None


def faults(tokenizer, arguments, show):
    chat = ChatFormat(tokenizer, arguments)
    own = [*tokenizer.convert_tokens_to_ids(list("ĊYes")), chat.end_of_turn or tokenizer.eos_token_id]
    answers = {
        "regenerated": {"content": "\nYes", "token_ids": own},
        "text": {"content": "Yes"},
        "reasoning": {"content": "Yes", "reasoning_content": "Hm", "thinking": "Hm"},
    }
    system = [{"role": "system", "content": "Be brief"}]
    question = {"role": "user", "content": "Well?"}
    start = system if chat.template.probe([*system, question], prompt=True) else []
    for kind, fields in answers.items():
        messages = [*start, *[question, {"role": "assistant", **fields}] * 2]
        prompts = [served(tokenizer, messages[:end], arguments) for end in (-3, -1)]
        found = list(trained_answers(chat, messages))
        if show:
            print(f"  {kind}: {chat.text(found[0][0])[-40:]!r} -> {chat.text(found[0][1])!r}")
        if [prompt for prompt, _ in found] != prompts:
            yield f"{kind}: another prompt"
        elif not all(ids == own if "token_ids" in fields else "Yes" in chat.text(ids) for _, ids in found):
            yield f"{kind}: another answer"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--show", action="store_true", help="print the end of each prompt, and its answer")
    args = parser.parse_args()
    counts = Counter()
    for path in sorted(path for folder in args.folders for path in folder.glob("*.jinja")):
        if path.stem.endswith("_training"):  # TRL's own variants, which no server uses.
            continue
        source = path.read_text("utf-8")
        modes = [{"enable_thinking": on} for on in (True, False)] if "enable_thinking" in source else [{}]
        try:
            if args.show:
                print(path.name)
            found = [fault for mode in modes for fault in faults(tokenizer_for(source), mode, args.show)]
            verdict = "wrong" if found else "right"
        except (UserError, BadRecord) as error:
            verdict, found = "refused", [str(error)]
        counts[verdict] += 1
        if found:
            print(f"{path.name}: {verdict}: {'; '.join(found)}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return int(counts["wrong"] > 0 or not counts["right"])


if __name__ == "__main__":
    sys.exit(main())
