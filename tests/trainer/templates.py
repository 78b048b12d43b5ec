"""Small chat templates, each with one habit of a real family, and what its target would write."""

from itertools import groupby

from tests.trainer.chat_models import load, make_tokenizer

MARKERS = ["<|lane|>", "<|say|>", "<|more|>", "<|muse|>", "<|mused|>"]
END = "<|im_end|>"


def turns(answer, opening="''", question="m.content", first=""):
    """ChatML, with Jinja expressions for the body of an answer, the end of the prompt, and other bodies."""
    return (
        f"{first}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}:"
        f"{{{{ ({answer}) if m.role == 'assistant' else ({question}) }}}}{END}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant:{{{{ {opening} }}}}{{% endif %}}"
    )


TEMPLATES = {
    # DeepSeek-R1: the prompt opens the reasoning, which no stored answer keeps.
    "forgetful": turns("m.content.split('</think>')[-1]", "'<think>\\n'"),
    # Nemotron: the prompt opens the reasoning or closes it, and a stored answer is given an empty block.
    "switched": turns(
        "'<think>\\n' + m.reasoning_content + '\\n</think>\\n' + m.content "
        "if loop.last and m.reasoning_content "
        "else '<think></think>' + m.content.split('</think>')[-1].strip()",
        "'<think></think>' if enable_thinking is false else '<think>\\n'",
    ),
    # gpt-oss: the target writes headers that a stored answer may not have.
    "lanes": turns(
        "raise_exception('no lanes') if '<|lane|>' in m.content else "
        "('<|lane|>draft<|say|>' + m.thinking + '<|more|>' if loop.last and m.thinking else '') "
        "+ '<|lane|>final<|say|>' + m.content"
    ),
    # Gemma 4: without thinking, the prompt ends in an empty thought.
    "musing": turns("m.content.split('<|mused|>')[-1]", "'' if enable_thinking else '<|muse|><|mused|>'"),
    # Mistral Nemo: the system prompt is part of a question, but only of one that comes last.
    "late system": (
        "{% for m in messages if m.role != 'system' %}"
        "{{ messages[0].content + '|' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content + ('<|say|>' if m.role == 'user' else '<|im_end|>') }}{% endfor %}"
    ),
    "dated": turns("m.content", first="{{ strftime_now('%d %b %Y') }}"),
    "tools": turns(
        "m.content + (m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls else '')",
        first="{{ tools | map(attribute='function.name') | join if tools }}",
    ),
}


def tokenizer_for(name):
    tokenizer = make_tokenizer(TEMPLATES[name])
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    return tokenizer


def trained_answers(dataset):
    """For each trained stretch, the ids before it and its own."""
    found = []
    for ids, mask in dataset:
        start = 0
        for trained, run in groupby(mask.tolist()):
            end = start + len(list(run))
            if trained:
                found.append((ids[:start].tolist(), ids[start:end].tolist()))
            start = end
    return found


def answers_of(folder, records, name="tools", **settings):
    """As `trained_answers`, in text, with ChatML's markers as ^ and $."""
    tokenizer = tokenizer_for(name)
    return [
        tuple(tokenizer.decode(ids).replace("<|im_start|>", "^").replace(END, "$") for ids in pair)
        for pair in trained_answers(load(folder, records, tokenizer, **settings))
    ]
