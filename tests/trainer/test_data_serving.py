"""Each trained answer stands behind the prompt that a server builds, and holds what the target writes."""

import json

import pytest

from dflash_train import cli
from dflash_train.data.chat import template
from dflash_train.data.chat.templating import ChatFormat
from dflash_train.data.rules import Rules
from tests.trainer.chat_models import CHATML, THINKING, chat, greedy, load, make_target, make_tokenizer, write
from tests.trainer.runs import ONE_AND_ONE, train
from tests.trainer.templates import END, TEMPLATES, answers_of, tokenizer_for, trained_answers

ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
THOUGHT = "Hm.\n</think>\nYes."
LANES = "<|lane|>draft<|say|>Hm.<|more|><|lane|>final<|say|>Yes."
APART = {"content": "Yes.", "reasoning_content": "Hm."}


@pytest.mark.parametrize(
    ("name", "arguments", "answer", "written"),
    [
        *[
            (name, {}, answer, THOUGHT)
            for name in ("forgetful", "switched")
            for answer in ({"content": THOUGHT}, {"content": f"<think>\n{THOUGHT}"}, APART)
        ],
        ("forgetful", {}, {"content": "Yes."}, "\n</think>\nYes."),
        ("switched", OFF, {"content": "Yes."}, "Yes."),
        ("switched", OFF, {"content": f"<think>\n{THOUGHT}"}, "Yes."),
        ("switched", OFF, APART, "Yes."),
        ("lanes", {}, {"content": LANES}, LANES),
        ("lanes", {}, APART, LANES),
        ("lanes", {}, {"content": "<|lane|>final<|say|>Yes."}, "<|lane|>final<|say|>Yes."),
        ("lanes", {}, {"content": "Yes."}, "<|lane|>final<|say|>Yes."),
        ("musing", {}, {"content": "Yes."}, "Yes."),
        ("musing", {}, {"content": "<|muse|>Hm.<|mused|>Yes."}, "Yes."),
        ("musing", ON, {"content": "<|muse|>Hm.<|mused|>Yes."}, "<|muse|>Hm.<|mused|>Yes."),
        ("musing", ON, APART, "<|muse|>Hm.<|mused|>Yes."),
        ("late system", {}, {"content": "Yes."}, "Yes."),
        ("dated", {}, {"content": "Use </think> here."}, "Use </think> here."),
    ],
)
def test_both_turns_are_trained_as_they_are_served(tmp_path, name, arguments, answer, written):
    tokenizer = tokenizer_for(name)
    messages = [{"role": "system", "content": "S"}, *chat("Q1", "", "Q2", "")["messages"]]
    for message in messages[2::2]:
        message |= answer
    dataset = load(tmp_path, [{"messages": messages}], tokenizer, template_args=arguments)
    if name == "lanes":  # Its server takes an answer apart, and is sent the reply alone.
        messages[2]["content"] = "Yes."
    prompts = [
        tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True, **arguments) for n in (2, 4)
    ]
    assert trained_answers(dataset) == [(p["input_ids"], tokenizer.encode(written + END)) for p in prompts]
    lost = "Hm." in str(answer) and "Hm." not in written
    assert ["2 answer(s) have reasoning" in note for note in dataset.report.notes()] == [True] * lost


def saved(folder, name):
    make_target("llama").save_pretrained(folder)
    tokenizer_for(name).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_regenerated_answers_are_trained_with_the_targets_own_tokens(tmp_path, name):
    source, output = (
        write(tmp_path / "in.jsonl", [{"system": "S", "turns": ["Q1", "Q2"]}]),
        tmp_path / "out.jsonl",
    )
    flags = ["--target", saved(tmp_path / "target", name), "--output", str(output), "--device", "cpu"]
    assert cli.main(["regenerate", str(source), *flags, "--max-new-tokens", "12"]) == 0
    tokenizer, model = tokenizer_for(name), make_target("llama")
    messages = json.loads(output.read_bytes())["messages"]
    expected = []
    for turn in (2, 4):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
        expected.append((prompt, greedy(model, prompt, len(messages[turn]["token_ids"]))))
    dataset = load(tmp_path, output.read_bytes(), tokenizer)
    assert trained_answers(dataset) == expected
    assert dataset.report.notes() == []
    # The text alone would not have given them back.
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for _, ids in expected)


def test_turns_share_a_sample_only_where_that_changes_no_token(tmp_path):
    tokenizer = make_tokenizer()
    usual, unusual = tokenizer.encode(f"x A{END}"), tokenizer.convert_tokens_to_ids(["x", "Ġ", "A", END])
    for ids, samples in ((usual, 1), (unusual, 2)):
        record = chat("Q1", "x A", "Q2", "x A")
        record["messages"][1]["token_ids"] = ids
        dataset = load(tmp_path, [record])
        assert (len(dataset), dataset.report.split) == (samples, samples - 1)
        (_, first), (prompt, _) = trained_answers(dataset)
        assert first == ids
        assert (
            prompt
            == tokenizer.apply_chat_template(record["messages"][:3], add_generation_prompt=True)["input_ids"]
        )


@pytest.mark.parametrize(
    ("fields", "remark"),
    [
        ({"token_ids": [1, 2, 3]}, "do not spell their text"),
        ({"token_ids": "none"}, "do not spell their text"),
        ({"token_ids": make_tokenizer().encode(f"Yes{END}"), "prompt_crc": 1}, "behind another prompt"),
    ],
)
def test_kept_tokens_that_no_longer_fit_are_pointed_out(tmp_path, fields, remark):
    record = chat("Q", "Yes")
    record["messages"][1] |= fields
    dataset = load(tmp_path, [record])
    assert make_tokenizer().decode(trained_answers(dataset)[0][1]) == f"Yes{END}"
    assert remark in dataset.report.notes()[0]


def test_an_answer_cut_off_in_its_reasoning_can_still_be_followed_up():
    chat_format = ChatFormat(tokenizer_for("lanes"))
    prompt = chat_format.prompt_ids(Rules().conversation(chat("Q1", "<|lane|>draft<|say|>Hm", "Q2")))
    assert f"assistant:<|lane|>final<|say|>{END}" in chat_format.text(prompt)


def test_a_closing_of_two_markers_is_trained_up_to_the_one_that_stops_the_target(tmp_path):
    tokenizer = make_tokenizer(CHATML.replace(END, f"{END}</s>"))
    ((_, answer),) = trained_answers(load(tmp_path, [chat("Q", "A")], tokenizer))
    assert tokenizer.decode(answer) == f"A{END}</s>"


def test_a_template_that_reads_only_lists_of_parts_is_given_them(tmp_path):
    tokenizer = make_tokenizer(CHATML.replace("m.content", "m.content[0].text"))
    assert (
        load(tmp_path, [chat("Q", "A")], tokenizer).fingerprint
        == load(tmp_path, [chat("Q", "A")]).fingerprint
    )


def test_the_date_is_todays_unless_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_train.data.cache.today", lambda: "2031-03-04")
    assert answers_of(tmp_path, [chat("Q", "A")], "dated")[0][0].startswith("04 Mar 2031")
    assert answers_of(tmp_path, [chat("Q", "A")], "dated", rules=Rules(date="2020-01-02"))[0][0].startswith(
        "02 Jan 2020"
    )


def test_a_run_and_a_job_keep_their_date_past_midnight(tmp_path, monkeypatch):
    target, data = saved(tmp_path / "target", "dated"), write(tmp_path / "in.jsonl", [chat("Q", "Yes")] * 2)
    flags = ["--target", target, "--data", data, *ONE_AND_ONE]
    output = tmp_path / "out.jsonl"
    job = ["regenerate", str(data), "--target", target, "--output", str(output), "--max-new-tokens", "4"]
    monkeypatch.setattr(template, "today", lambda: "2031-03-04")
    assert train(tmp_path / "run", *flags, steps=1) == cli.main(job) == 0
    whole = output.read_bytes()
    output.write_bytes(whole[:-9])
    monkeypatch.setattr(template, "today", lambda: "2031-03-05")
    monkeypatch.setenv("DFLASH_TRAIN_CACHE", str(tmp_path / "empty"))
    assert train(tmp_path / "run", "--resume", *flags, steps=2) == cli.main(job) == 0
    assert output.read_bytes() == whole


@pytest.mark.parametrize("command", ["check-data", "regenerate", "train"])
@pytest.mark.parametrize(
    ("name", "complaint"),
    [("enable_thinkng", "enable_thinkng; did you mean enable_thinking?"), ("messages", "cannot be set")],
)
def test_an_argument_that_the_template_never_reads_is_refused(tmp_path, capsys, command, name, complaint):
    data = str(write(tmp_path / "in.jsonl", [chat("Q", "A")]))
    rest = {"check-data": [data], "regenerate": [data], "train": ["--data", data, "--no-threadsafe"]}[command]
    rest += [] if command == "check-data" else ["--output", str(tmp_path / "out")]
    target = saved(tmp_path / "target", "switched")
    assert cli.main([command, *rest, "--target", target, "--template-arg", f"{name}=false"]) == 1
    assert complaint in capsys.readouterr().err


def test_arguments_are_found_in_a_template_with_transformers_own_tags():
    source = "{% generation %}{% for _ in 'a' %}{% break %}{% endfor %}"
    source += "{% set mood = mood or 1 %}{% endgeneration %}"
    template.check_arguments(make_tokenizer(source + THINKING), ["mood", "enable_thinking"])
    with pytest.raises(cli.UserError, match="never reads the argument parts"):
        template.check_arguments(make_tokenizer(source + THINKING), ["parts"])
