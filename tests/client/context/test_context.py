import os
import shlex
import subprocess
import sys
import threading

import pytest

import stepwatch
from stepwatch.client.context import command
from stepwatch.client.context.command import describe_command, find_git_commit
from stepwatch.settings import load
from tests.support.programs import need

# Made here, so that no scanner takes them for real ones.
NOISE = "a1B2c3D4" * 4


@pytest.mark.parametrize(
    ("command", "masked"),
    [
        ("--token abc --lr 1", "--token *** --lr 1"),
        ("--hf_token=abc -password abc", "--hf_token=*** -password ***"),
        ("--wandb-api-key -abc --apiKey abc", "--wandb-api-key *** --apiKey ***"),
        ("--db-password-prod 'two words'", "--db-password-prod ***"),
        (
            "env PGPASSWORD='a b' AWS_SECRET_ACCESS_KEY=x",
            "env PGPASSWORD=*** AWS_SECRET_ACCESS_KEY=***",
        ),
        ("+logger.wandb.key=abc", "+logger.wandb.key=***"),
        ("--env HF_TOKEN=abc --set=auth.token=abc", "--env HF_TOKEN=*** --set=auth.token=***"),
        (f"HF_TOKEN_READ={NOISE} --eos-token {NOISE}", "HF_TOKEN_READ=*** --eos-token ***"),
        ("--db postgres://me:p@ss@host/db", "--db postgres://***@host/db"),
        ("s3://id:ab/cd@bucket https://abc@host/a@b", "s3://***@bucket https://***@host/a@b"),
        ("https://b/k?X-Amz-Date=1&X-Amz-Signature=ab", "https://b/k?***"),
        ("--data=https://b/k?sv=1&sig=ab", "--data=https://b/k?***"),
        ("https://hooks.slack.com/services/T/B/x", "https://hooks.slack.com/services/***"),
        (f"hf_{NOISE} --a=sk-proj-{NOISE} ghp_{NOISE}", "*** --a=*** ***"),
        (f"AKIA{'A1' * 8} eyJ{NOISE}.{NOISE}.{NOISE}", "*** ***"),
        ("sh -c 'TOKEN=\"a b\" go --secret c --n 1'", "sh -c 'TOKEN=*** go --secret *** --n 1'"),
        ("""'{"api_key": "a\\"b", "lr": 1}'""", """'{"api_key": ***, "lr": 1}'"""),
        ("""-c 'login(token="abc")'""", "-c 'login(token=***)'"),
        ("-H 'Authorization: Basic abc'", "-H 'Authorization: ***'"),
    ],
)
def test_secrets_are_masked(command, masked):
    assert shlex.split(describe_command(shlex.split(command))) == shlex.split(masked)


@pytest.mark.parametrize(
    "command",
    [
        "--max-tokens 512 --tokenizer gpt2 --max_new_tokens=9 tokenizer.path=/a",
        "--pad-token '<pad>' --pad_token_id 0 --token-budget 4096 --key-dim 64 --text-key body",
        "--use_auth_token --lr 1 --monkey yes --keys a --author me",
        "tokenize.py secrets.yaml task-with-a-name-that-is-long --hf_model hf_models/bert",
        "https://host:8080/data?split=train git@host:a/b.git 'two words' '' '$(id)'",
    ],
)
def test_the_rest_is_kept_as_a_shell_would_take_it(command):
    assert shlex.split(describe_command(shlex.split(command))) == shlex.split(command)


def test_command_is_bounded_and_cut_after_masking():
    described = describe_command(["a" * 970, f"hf_{NOISE}", *["file"] * 100_000])
    assert (len(described), described[970:].split()[0], described[-3:]) == (1000, "'***'", "...")
    cut_in_password = f"token={'a' * 5970} https://me:{NOISE}@host"
    assert NOISE[:4] not in describe_command(["sh", "-c", cut_in_password])
    assert describe_command([os.fsdecode(b"\xff")]).encode() == "'\ufffd'".encode()
    assert describe_command(["python", "-c", "mine()"], with_source=False) == "python -c ..."


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    command = [need("git"), "-C", folder, *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder):
    if not (folder / ".git").exists():
        folder.mkdir(exist_ok=True)
        git(folder, "init")
    git(folder, "commit", "--allow-empty", "-m", str(folder))
    return git(folder, "rev-parse", "HEAD")


def test_commit_is_gits_own_in_every_state_of_a_checkout(tmp_path):
    main, linked = tmp_path / "main", tmp_path / "linked"
    first, second = commit(main), commit(main)
    (main / "deep/er").mkdir(parents=True)
    assert find_git_commit("", main / "deep/er", {}) == second
    git(main, "worktree", "add", "-b", "topic/a", linked, first)
    third = commit(linked)
    assert find_git_commit("", linked, {}) == third
    git(main, "pack-refs", "--all")
    assert [find_git_commit("", folder, {}) for folder in (main, linked)] == [second, third]
    fourth = commit(main)
    assert find_git_commit("", main, {}) == fourth
    git(main, "checkout", "--detach", first)
    assert find_git_commit("", main, {}) == first


def test_scripts_checkout_beats_the_working_folder_beats_ci(tmp_path):
    code, work, empty = tmp_path / "code", tmp_path / "work", tmp_path / "empty"
    of_code, of_work, ci = commit(code), commit(work), {"GIT_COMMIT": "?", "GITHUB_SHA": "a" * 40}
    for script in ("train.py", "env/bin/tool", "env/site-packages/tool.py"):
        (code / script).parent.mkdir(parents=True, exist_ok=True)
        (code / script).touch()
        expected = of_code if script == "train.py" else of_work
        assert find_git_commit(f"../code/{script}", work, ci) == expected
    assert find_git_commit("-c", work, ci) == of_work
    git(tmp_path, "init", empty)
    assert find_git_commit("-c", empty, ci) == "a" * 40
    assert find_git_commit("-c", None, {}) == ""


def test_worker_has_its_context_with_no_effort(site, stored, pipeline):
    head = commit(site.folder)
    env = {"STEPWATCH_TOPIC_PREFIX": pipeline.transport.prefix}
    program = "import stepwatch; stepwatch.init()"
    job = site.job(program, env=env, launcher=["-X", "token=abc"], cwd="/")
    assert job.wait() == 0
    [(command, *rest)] = stored("SELECT command, git_commit, gpu_model, tags FROM workers")
    assert shlex.split(command) == [sys.executable, "-X", "token=***", str(job.args[-1])]
    assert rest == [head, None, {}]


def test_disk_that_hangs_holds_up_neither_init_nor_close(stored, monkeypatch):
    returned = threading.Event()
    monkeypatch.setattr(command, "find_git_commit", lambda *_: returned.wait() and "")
    try:
        with stepwatch.init("job"):
            pass
    finally:
        returned.set()
    assert stored("SELECT status, git_commit FROM workers") == [("finished", None)]


@pytest.mark.parametrize(
    ("variable", "tags"),
    [
        ("team=vision, lr=9,filter=a=b,", {"team": "vision", "filter": "a=b"}),
        ('{"team": "a,b", "lr": 9, "seed": 1}', {"team": "a,b", "seed": "1"}),
        ("vision", {}),
        ("{team", {}),
    ],
)
def test_tags_of_the_variable_go_under_those_of_init(stored, monkeypatch, caplog, variable, tags):
    monkeypatch.setenv("STEPWATCH_TAGS", variable)
    with stepwatch.init("job", tags={"lr": 0.1}):
        pass
    assert stored("SELECT tags FROM workers") == [(tags | {"lr": "0.1"},)]
    assert ("tags must be" in caplog.text) == (not tags)


def test_tags_may_be_a_table_in_the_file_that_commands_read_too(stored, tmp_path):
    (tmp_path / "stepwatch.toml").write_text("[tags]\nteam = 'vision'\nnodes = 2")
    with stepwatch.init("job"):
        pass
    assert stored("SELECT tags FROM workers") == [({"team": "vision", "nodes": "2"},)]
    assert load().tags == {"team": "vision", "nodes": 2}
