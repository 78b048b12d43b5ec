"""A run after training: a target that moves or changes, checkpoints, stale drafters and the model card."""

import json
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file

import torch_threadsafe
from dflash_train import cli
from dflash_train.drafter import export
from dflash_train.output import card
from tests.trainer.chat_models import THINKING, chat, make_target, make_tokenizer, write
from tests.trainer.runs import ONE_AND_ONE, TIMEOUT, on_call, on_target, train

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
    assert (status, "is not the target that this drafter was trained" in errors) == (0, True)


@pytest.mark.parametrize("change", [{"hidden_act": "gelu"}, {"rope_parameters": {"rope_theta": 5.0}}])
def test_resuming_refuses_a_target_with_another_config(trained, run, tmp_path, command, change):
    target = shutil.copytree(trained / "target", tmp_path / "target")
    write(target / "config.json", json.dumps(json.loads((target / "config.json").read_bytes()) | change))
    status, _, errors = command("train", "--resume", "--output", run, "--max-steps", 5, "--target", target)
    assert (status, f"its config has another {next(iter(change))}" in errors) == (1, True)


def test_a_checkpoint_knows_its_target_and_settings_without_the_runs_file(trained, run, tmp_path, capsys):
    (run / "run.json").unlink()
    flags = ["--resume", "--data", trained / DATA, "--template-arg", "enable_thinking=false", *ONE_AND_ONE]
    assert train(run, *flags, "--target", save(tmp_path / "other", change=1e-3)) == 1
    assert "its weights are not those" in capsys.readouterr().err
    assert train(run, *flags, "--target", trained / "target", "--seed", 1) == 1
    assert "cannot resume with train.seed = 1" in capsys.readouterr().err
    assert train(run, *flags, "--target", trained / "target") == 0


@pytest.mark.parametrize("again", ["train --resume --max-steps 5 --output", "export --checkpoint 2 --run"])
def test_new_weights_leave_the_owners_files_words_and_results(run, command, again):
    folder = run / "drafter"
    (folder / ".git").mkdir()
    own = {write(folder / name, name): name for name in (".git/HEAD", "LICENSE")}
    assert command("eval", "--run", run, *QUICK)[0] == 0
    text = (folder / "README.md").read_text().replace("---\n", "---\n# Mine\nlicense: mit\n", 1)
    text = text.replace("# DFlash drafter", "# My drafter").replace("- **Data:**", "- **Data:** private,")
    write(folder / "README.md", text + "\nThanks to all.\n")
    weights = (folder / "model.safetensors").read_bytes()

    assert command(*again.split(), run)[0] == 0
    assert (folder / "model.safetensors").read_bytes() != weights
    assert {path: path.read_text() for path in own} == own
    assert len(list(folder.iterdir())) == 5
    text = (folder / "README.md").read_text()
    for words in (
        "# Mine",
        "license: mit",
        "# My drafter",
        "private,",
        "Thanks to all.",
        "- Step 4, weights",
    ):
        assert words in text
    assert "**Training:** 4 steps" not in text and "**Training:** " in text


@pytest.mark.parametrize("name", ["metrics.jsonl", "training.png", "run.json", "drafter/config.json"])
def test_another_programs_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write(tmp_path / name, '{"step": 1}\n')
    assert train(tmp_path) == train(tmp_path, "--resume") == 1
    assert (tmp_path / name).read_text() == '{"step": 1}\n'


def test_a_linked_drafter_gets_its_new_weights_behind_the_link(run, tmp_path, command):
    behind = (run / "drafter").rename(tmp_path / "behind")
    (run / "drafter").symlink_to(behind)
    for steps in (5, 6):
        assert command("train", "--resume", "--output", run, "--max-steps", steps)[0] == 0
        assert (run / "drafter").is_symlink() and card.stored_facts(behind)["step"] == steps


def test_export_fills_the_very_folder_that_it_is_given_as_a_mount_point_needs(run, tmp_path, command):
    (output := tmp_path / "mounted").mkdir()
    inode = output.stat().st_ino
    assert command("export", "--run", run, "--output", output)[0] == 0
    assert (output.stat().st_ino, card.stored_facts(output)["step"]) == (inode, 4)


def test_two_exports_to_one_folder_take_turns(run, tmp_path, monkeypatch):
    writing, second_came = threading.Event(), threading.Event()
    acquire = filelock.FileLock.acquire

    def announced(*arguments, **options):
        if writing.is_set():
            second_came.set()
        return acquire(*arguments, **options)

    def exported(step):
        return cli.main(
            ["export", "--run", str(run), "--checkpoint", step, "--output", str(tmp_path / "out")]
        )

    monkeypatch.setattr(filelock.FileLock, "acquire", announced)
    on_call(monkeypatch, export, "save_drafter", 1, lambda *_: (writing.set(), second_came.wait(TIMEOUT)))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(exported, "2")
        assert writing.wait(TIMEOUT)
        assert exported("4") == first.result(TIMEOUT) == 0
    ours, theirs = (
        {p.name: p.read_bytes() for p in f.iterdir()} for f in (tmp_path / "out", run / "drafter")
    )
    assert ours == theirs


def test_the_card_holds_no_local_path_and_can_name_its_base_model(trained, run, command):
    path = run / "drafter/README.md"
    assert (
        command("eval", "--run", run, *QUICK, "--data", trained / DATA, "--target", trained / "target")[0]
        == 0
    )
    assert str(trained.parent) not in path.read_text()
    for flags in (["--base-model", "some/model"], []):
        assert command("export", "--run", run, *flags)[0] == 0
        assert ModelCard.load(path).data.base_model == "some/model"
        assert "vllm serve some/model " in path.read_text()


def test_a_fault_in_decoding_fails_and_is_marked_in_the_card(tmp_path, command):
    # The frequencies change past 24 tokens, so a block and a single token disagree there.
    rope = "rope_type='longrope', rope_theta=1e4, factor=2.0, original_max_position_embeddings=24"
    rope += f", short_factor={[1.0] * 8}, long_factor={[8.0] * 8}"
    flag, table = on_target("llama", intermediate_size=128, initializer_range=0.2)
    assert train(tmp_path, flag, f"{table[:-1]}, rope_parameters={{{rope}}}}}", *ONE_AND_ONE, steps=1) == 0
    status, result, errors = command(
        "eval", "--run", tmp_path, *QUICK, "--max-prompts", 3, "--max-new-tokens", 32
    )
    assert (status, result["faults"] > 0, "decoding is at fault" in errors) == (1, True, True)
    assert f"**FAULT in decoding on {result['faults']} prompt" in (tmp_path / "drafter/README.md").read_text()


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
    assert "give --target" in command(*flags)[2]
    flags += ["--target", trained / "target"]
    assert command(*flags)[1]["matches_greedy"]
    (folder / "README.md").write_text("Someone else's card")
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
    assert {DATA, "target", '{"enable_thinking": false}'} <= set(spans)
    commands, for_llama_cpp = (token.content for token in tokens if token.type == "fence")
    vllm, sglang = map(shlex.split, commands.splitlines())
    for words in (vllm, sglang):
        assert json.loads(words[words.index("--default-chat-template-kwargs") + 1]) == {
            "enable_thinking": False
        }
    assert (json.loads(vllm[-1])["num_speculative_tokens"], sglang[-1]) == (7, "8")
    assert json.loads(vllm[-1])["draft_sample_method"] == "probabilistic"
    *conversions, server = map(shlex.split, for_llama_cpp.splitlines())
    assert [words[-1] for words in conversions] == [server[server.index(flag) + 1] for flag in ("-m", "-md")]
    assert server[server.index("--spec-draft-n-max") + 1] == "7"
    assert server[-2:] == ["--chat-template-kwargs", '{"enable_thinking": false}']
    assert "may accept less" in text  # It has a causal sliding layer beside a full one.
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
