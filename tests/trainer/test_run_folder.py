"""A run after training: a target that moves or changes, checkpoints, stale drafters and the model card."""

import json
import shlex
import shutil

import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file

import torch_threadsafe
from dflash_train import cli
from dflash_train.output import card
from tests.trainer.chat_models import THINKING, chat, make_target, make_tokenizer, write
from tests.trainer.runs import ONE_AND_ONE, train

DATA = "*chats* `x` <b>.jsonl"
QUICK = ["--device", "cpu", "--max-prompts", 1, "--max-new-tokens", 4, "--json"]


def save(folder, change=0.0, **options):
    model = make_target("llama")
    model.model.layers[1].mlp.up_proj.weight[3, 5] += change
    model.save_pretrained(folder, **options)
    make_tokenizer(THINKING).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    work = tmp_path_factory.mktemp("trained")
    data = write(work / DATA, [chat(f"{number}?", "Yes, it is") for number in range(10)])
    flags = ["--target", save(work / "target"), "--data", data, "--template-arg", "enable_thinking=false"]
    flags += ["--checkpoint-every", 2, "--set", f"data.cache_dir={work / 'cache'}"]
    assert train(work / "run", *flags, *ONE_AND_ONE, steps=4) == 0
    return work


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


@pytest.fixture
def command(capsys):
    """Gives the exit status, the JSON that was printed if any, and standard error."""

    def call(*arguments):
        capsys.readouterr()
        status = cli.main(list(map(str, arguments)))
        output = capsys.readouterr()
        return status, json.loads(output.out or "null"), output.err

    return call


def test_resuming_follows_a_target_that_moved_and_refuses_one_that_changed(run, tmp_path, command):
    resume = ["train", "--resume", "--output", run, "--max-steps"]
    moved = save(tmp_path / "moved", max_shard_size="200KB")
    assert command(*resume, 5, "--target", moved)[0] == 0
    shutil.rmtree(moved)
    assert "give its new place with --target" in command(*resume, 6)[2]
    save(moved, change=1e-3)
    status, _, errors = command(*resume, 6)
    assert (status, "its weights are not those" in errors) == (1, True)
    status, _, errors = command("eval", "--run", run, *QUICK)
    assert (status, "are not those that this run trained against" in errors) == (0, True)


def test_any_checkpoint_can_be_exported(run, tmp_path, command):
    assert command("export", "--run", run, "--checkpoint", 2, "--output", tmp_path / "two")[0] == 0
    expected = load_file(run / "checkpoints/step-00000002/weights.safetensors")
    exported = load_file(tmp_path / "two/model.safetensors")
    torch.testing.assert_close(exported, {name: t.bfloat16() for name, t in expected.items()}, atol=0, rtol=0)
    assert (
        command("export", "--checkpoint", run / "checkpoints/step-00000004", "--output", tmp_path / "two")[0]
        == 0
    )
    for file in (run / "drafter").iterdir():
        assert (tmp_path / "two" / file.name).read_bytes() == file.read_bytes()


def test_a_stale_drafter_is_scored_only_with_a_warning(run, command):
    assert command("eval", "--run", run, *QUICK)[1]["stale"] is False
    assert command("export", "--run", run, "--checkpoint", 2)[0] == 0
    (run / "drafter/README.md").unlink()
    for flags in (["--run", run], ["--drafter", run / "drafter"]):
        _, result, errors = command("eval", *flags, *QUICK)
        assert result["stale"] and "newer checkpoint, of step 4" in errors
    _, result, errors = command("eval", "--run", run, "--checkpoint", "latest", *QUICK)
    assert not result["stale"] and "checkpoint of step 4" in errors
    shutil.rmtree(run / "checkpoints/step-00000004")
    assert "has reached step 4" in command("eval", "--run", run, *QUICK)[2]
    shutil.rmtree(run / "drafter")
    assert "checkpoint of step 2" in command("eval", "--run", run, *QUICK)[2]


def test_a_drafter_folder_is_scored_without_its_run(trained, tmp_path, command):
    folder = shutil.copytree(trained / "run/drafter", tmp_path / "published")
    flags = ["eval", "--drafter", folder, "--data", write(tmp_path / "prompts.txt", "Why?"), *QUICK]
    assert command(*flags)[1]["matches_greedy"]
    (folder / "README.md").write_text("Someone else's card")
    assert "give --target" in command(*flags)[2]
    flags += ["--target", trained / "target"]
    assert command(*flags)[1]["matches_greedy"]
    assert (folder / "README.md").read_text() == "Someone else's card"
    assert "did you mean enable_thinking?" in command(*flags, "--template-arg", "enable_think=false")[2]


def test_the_card_says_what_was_trained_measured_and_how_to_serve_it(trained, run, command):
    path = run / "drafter/README.md"
    assert "Not yet measured" in path.read_text()
    path.write_text(path.read_text() + "\nA note of the owner's.\n")
    results = [command("eval", "--run", run, *QUICK, *flags)[1] for flags in ([], [], ["--untrained"])]
    text = path.read_text()
    assert (
        text.count("acceptance length") == text.count(f"**{results[1]['acceptance_length']:.2f}** of 8") == 1
    )
    assert "Not yet measured" not in text and text.endswith("A note of the owner's.\n")

    tokens = MarkdownIt().parse(text)
    spans = [
        child.content for token in tokens for child in token.children or () if child.type == "code_inline"
    ]
    assert {DATA, str(trained / "target"), '{"enable_thinking": false}'} <= set(spans)
    (commands,) = (token.content for token in tokens if token.type == "fence")
    vllm, sglang = map(shlex.split, commands.splitlines())
    for words in (vllm, sglang):
        assert json.loads(words[words.index("--default-chat-template-kwargs") + 1]) == {
            "enable_thinking": False
        }
    assert (json.loads(vllm[-1])["num_speculative_tokens"], sglang[-1]) == (7, "8")
    assert "--default-chat-template-kwargs" not in "".join(card.serving_commands("a/b", {}, 8))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("export", "give --run"),
        ("export --run RUN --checkpoint 3", "are: 2, 4"),
        ("export --run RUN --output RUN", "holds other files"),
        ("export --run RUN --output RUN/run.json", "is not a folder"),
        ("export --run RUN --output RUN/run.json/below", "cannot write"),
        ("export --run RUN --template-arg enable_thinking=true", "the run was trained with"),
        ("eval --run RUN/run.json", "cannot read"),
        ("eval --drafter RUN/nothing", "no such folder"),
        ("eval --drafter RUN/checkpoints", "cannot read the drafter's config"),
        ("eval --drafter RUN/drafter --run RUN", "either --drafter"),
        ("eval --run RUN --target RUN", "cannot load the config"),
        ("train --resume --output RUN --template-arg enable_thinking=true", "the training data is not what"),
        ("train --resume --output RUN --set data.date=soon", "data.date must be a date"),
    ],
)
def test_an_ordinary_mistake_is_named_and_harms_nothing(run, command, arguments, complaint):
    before = {path: path.read_bytes() for path in run.rglob("*.*") if path.is_file() and path.name != ".lock"}
    status, _, errors = command(*arguments.replace("RUN", str(run)).split())
    assert (status, complaint in errors) == (1, True), errors
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("content", ["{}", "[1"])
def test_a_damaged_target_is_named(tmp_path, command, name, content):
    write(save(tmp_path / "target") / name, content)
    status, _, errors = command(
        "regenerate", "--invent", 1, "--target", tmp_path / "target", "--output", tmp_path / "out"
    )
    assert (status, "error: cannot load the" in errors) == (1, True), errors


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"dflash-train {torch_threadsafe.__version__}\n"
