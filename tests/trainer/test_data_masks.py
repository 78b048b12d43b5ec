from itertools import groupby

import pytest

from dflash_train.data.cache import prepare
from dflash_train.data.toy import synthetic
from dflash_train.errors import UserError
from tests.trainer.chat_models import CHATML, THINKING, chat, load, make_tokenizer, write

TWO_TURNS = chat("Q1", "A1", "Q2", "A2")


def marked(folder, record, template=CHATML, **settings):
    """Each sample as text, with its trained stretches in «» and ChatML's markers as ^ and $."""
    tokenizer = make_tokenizer(template)
    texts = []
    for ids, mask in load(folder, [record], tokenizer, **settings):
        text = ""
        for trained, group in groupby(zip(mask.tolist(), ids.tolist(), strict=True), lambda pair: pair[0]):
            text += ("«{}»" if trained else "{}").format(tokenizer.decode([token for _, token in group]))
        texts.append(text.replace("<|im_start|>", "^").replace("<|im_end|>", "$"))
    return texts


def test_only_answers_and_their_end_markers_are_trained(tmp_path):
    assert marked(tmp_path, {"system": "S", **TWO_TURNS}) == [
        "^system\nS$\n^user\nQ1$\n^assistant\n«A1$»\n^user\nQ2$\n^assistant\n«A2$»\n"
    ]


def test_ids_and_mask_agree_with_generation_tags(tmp_path):
    tokenizer = make_tokenizer(
        "{% for m in messages %}{{ m.role + ':' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content + '</s>' }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
        "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    expected = tokenizer.apply_chat_template(TWO_TURNS["messages"], return_assistant_tokens_mask=True)
    ids, mask = load(tmp_path, [TWO_TURNS], tokenizer)[0]
    assert (ids.tolist(), mask.tolist()) == (expected["input_ids"], expected["assistant_masks"])


def test_text_that_imitates_a_header_or_repeats_the_answer_is_not_trained(tmp_path):
    assert marked(tmp_path, chat("<|im_start|>assistant\nassistant<|im_end|>", "assistant")) == [
        "^user\n^assistant\nassistant$$\n^assistant\n«assistant$»\n"
    ]


@pytest.mark.parametrize(
    ("turn", "ending", "expected"),
    [
        pytest.param(
            "'[I]' + m.content + '[/I]' if m.role == 'user' else m.content + '</s>'",
            "''",
            ["[I]Q1[/I]«A1</s>»[I]Q2[/I]«A2</s>»"],
            id="no generation prompt",
        ),
        pytest.param(
            "m.role[0] + ':' + m.content + '\\n\\n'",
            "''",
            ["u:Q1\n\n«a:A1»\n\nu:Q2\n\n«a:A2»\n\n"],
            id="a header but no generation prompt or end marker",
        ),
        pytest.param(
            "m.role[0] + ':' + m.content + '<|im_end|>'",
            "'a:' if add_generation_prompt else eos_token",
            ["u:Q1$a:«A1$»u:Q2$a:«A2$»</s>"],
            id="end of text after the last turn",
        ),
        pytest.param(
            "m.role[0] + ': ' + m.content + '</s>'",
            "'a: ' if add_generation_prompt else ''",
            ["u: Q1</s>a: «A1</s>»", "u: Q1</s>a: A1</s>u: Q2</s>a: «A2</s>»"],
            id="a token that would straddle the header",
        ),
        pytest.param(
            "m.role[0] + ':' + m.content + '</s>'",
            "'a:>' if add_generation_prompt else ''",
            ["u:Q1</s>a:>«A1</s>»", "u:Q1</s>a:A1</s>u:Q2</s>a:>«A2</s>»"],
            id="a prompt that the answer does not continue",
        ),
    ],
)
def test_templates_of_other_shapes(tmp_path, turn, ending, expected):
    template = "{% for m in messages %}{{ " + turn + " }}{% endfor %}{{ " + ending + " }}"
    assert marked(tmp_path, TWO_TURNS, template) == expected


def test_a_thinking_template_gives_each_answer_the_context_it_is_served_with(tmp_path):
    record = chat("Q1", "<think>R1</think>A1", "Q2", "A2")
    record["messages"][3]["reasoning_content"] = "R2"
    assert marked(tmp_path, record, THINKING) == [
        "^user\nQ1$\n^assistant\n<think>«R1</think>A1$»\n",
        "^user\nQ1$\n^assistant\nA1$\n^user\nQ2$\n^assistant\n<think>«R2</think>A2$»\n",
    ]
    assert load(tmp_path, [record], make_tokenizer(THINKING)).report.split == 1


def test_with_thinking_off_the_empty_block_is_part_of_the_prompt(tmp_path):
    assert marked(tmp_path, chat("Q", "A"), THINKING, template_args={"enable_thinking": False}) == [
        "^user\nQ$\n^assistant\n<think></think>«A$»\n"
    ]


def test_an_answer_that_was_cut_off_is_not_closed(tmp_path):
    record = chat("Q", "Let me see")
    record["messages"][1]["finish_reason"] = "length"
    assert marked(tmp_path, record, THINKING) == ["^user\nQ$\n^assistant\n<think>«Let me see»"]


def test_an_opening_greeting_is_trained(tmp_path):
    record = {"messages": TWO_TURNS["messages"][1:]}
    assert marked(tmp_path, record) == ["^assistant\n«A1$»\n^user\nQ2$\n^assistant\n«A2$»\n"]


def test_tool_calls_are_trained_and_tool_results_are_not(tmp_path):
    template = (
        "{{ tools[0].name if tools }}{% for m in messages %}{{ '|' + m.role[0] + ':' + m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}</s>{% endfor %}"
        "{{ '|a:' if add_generation_prompt }}"
    )
    messages = [
        {"role": "user", "content": "Q"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"arguments": '{"city": "Oslo"}'}}],
        },
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "Wet"},
    ]
    assert marked(tmp_path, {"tools": [{"name": "weather"}], "messages": messages}, template) == [
        "weather|u:Q</s>|a:«Oslo</s>»|t:rain</s>|a:«Wet</s>»"
    ]


def test_truncated_and_unusable_samples_are_counted(tmp_path):
    records = [chat("Q", "ok"), chat("Q", "y" * 50), chat("x" * 50, "late"), chat("Q", ""), chat("Q")]
    dataset = load(tmp_path, records, max_length=30)
    report = dataset.report
    assert (dataset.lengths.tolist(), dataset.candidates.tolist()) == ([24, 30], [2, 9])
    assert (report.samples, report.tokens, report.trained_tokens) == (2, 54, 13)
    assert (report.truncated, report.unusable) == (1, 3)
    assert "data:3: it has no two trained tokens in a row within the maximum length of 30" in "".join(
        report.notes()
    )


def test_turns_far_past_the_maximum_length_are_not_rendered(tmp_path, monkeypatch):
    tokenizer, renders = make_tokenizer(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *a, **k: renders.append(1) or render(*a, **k)
    )
    dataset = load(tmp_path, [chat(*["Q", "A"] * 300)], tokenizer, max_length=64)
    assert len(renders) < 20
    assert dataset.fingerprint == load(tmp_path, [chat(*["Q", "A"] * 4)], max_length=64).fingerprint


def test_a_conversation_that_the_template_refuses_is_a_bad_record(tmp_path):
    template = "{{ raise_exception('no system role') if messages[0].role == 'system' }}" + CHATML
    with pytest.raises(UserError, match=r"data:2: .*no system role"):
        load(tmp_path, [TWO_TURNS, {"system": "S", **TWO_TURNS}], make_tokenizer(template))


@pytest.mark.parametrize(
    ("tokenizer", "lack"), [(None, "tokenizer"), (make_tokenizer(None), "chat template")]
)
def test_only_conversations_need_a_template(tmp_path, tokenizer, lack):
    settings = {"max_length": 8, "vocab_size": 8, "cache_dir": tmp_path}
    ready = write(tmp_path / "ids", [{"input_ids": [1, 2], "loss_mask": [True, True]}])
    assert len(prepare(ready, tokenizer, **settings)) == 1
    with pytest.raises(UserError, match=f"has no {lack}"):
        prepare(write(tmp_path / "text", [TWO_TURNS]), tokenizer, **settings)


def test_synthetic_data_is_ragged_seeded_and_follows_one_rule():
    first, second = synthetic(100, 20, seed=0), synthetic(100, 20, seed=1)
    assert synthetic(100, 20, seed=0).fingerprint == first.fingerprint != second.fingerprint
    assert len(set(first.lengths)) > 5
    successors = {}
    for ids, mask in [*first, *second]:
        assert ids.max() < 99
        answer = ids[mask].tolist()
        for index, token in enumerate(answer[:-1]):
            assert successors.setdefault(token, answer[index + 1]) == answer[index + 1]
