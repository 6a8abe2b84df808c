"""One clear line with the cause, no traceback, and never exit 0."""

import subprocess
from pathlib import Path

import pytest
from support.engines import CANARY, cli, free_port

import canary
from canary.common import caps
from canary.scanning.planning.probe import load_probe

CROWD = '[[step]]\nkind = "crowd"\n'


def refusal(*arguments):
    result = cli(*arguments)
    output = result.stdout + result.stderr
    assert "Traceback" not in output
    assert len(output.splitlines()) <= (2 if result.returncode == 2 else 6)
    return result.returncode, output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pool": "lots"}, "not a size"),
        ({"pool": "681.280"}, "not a size"),
        ({"pool": 68}, "sizes are in tokens"),
        ({"pool": "2k", "context": "1k"}, "above the context"),
        ({"context": "101M"}, "over the limit"),
        ({"tenants": caps.TENANTS + 1}, "10000"),
        ({"tenants": 0}, "tenants"),
        ({"rpm": float("nan")}, "rpm"),
        ({"max_cost": 5}, "needs a price"),
        ({"body": "{oops"}, "JSON object"),
        ({"body": {"max_tokens": 9999}}, "sets 'max_tokens' itself"),
        ({"header": "no colon"}, "Name: value"),
        ({"header": "X: ${UNSET_VARIABLE}"}, "UNSET_VARIABLE"),
        ({"key_env": "UNSET_VARIABLE"}, "UNSET_VARIABLE is not set"),
        ({"key_env": "sk-pasted"}, "variable that you named"),
        ({"dialect": "caht"}, "did you mean 'chat'"),
        ({"probe": "overflw"}, "did you mean 'overflow'"),
        ({"model": "simulator"}, "did you mean 'simulation'"),
        ({"tokenizer": "missing.json"}, "cannot read"),
        ({"ca_cert": "missing.pem"}, "cannot load"),
        ({"contxt": 5}, "did you mean 'context'"),
    ],
)
def test_a_bad_option_is_refused_before_any_prompt(engine, options, cause):
    server = engine()
    with pytest.raises(canary.UsageError, match=cause):
        canary.scan(server.url, **options)
    assert server.engine.prompt_lengths == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[step]]\nkind = "crowds"', "step 1: unknown kind 'crowds'; did you mean 'crowd'"),
        (
            CROWD + "tennants = 3",
            r"step 1 \(crowd\): unknown key 'tennants'; did you mean 'tenants'",
        ),
        (CROWD + 'tenants = "many"', "tenants: write a whole number"),
        (CROWD + "tenants = true", "tenants: write a whole number"),
        (CROWD + "tokens = 5", "too short"),
        (CROWD + 'tokens = "5k"', "over the context"),
        (CROWD + 'tokens = "context-5k"', "too short"),
        (CROWD + 'tokens = "egde"', "not a length"),
        (CROWD + "tokens = 680,000", "not valid TOML.*line 3"),
        ('[step]\nkind = "crowd"', "double brackets"),
        ('[[steps]]\nkind = "crowd"', "did you mean 'step'"),
        ("[[step]]\ntokens = 500", "kind is required"),
        ('[[step]]\nkind = "threshold"', "put `overflow` before it"),
        ("[[step]]\nkind = \u201ccrowd\u201d", "curly quotes"),
        ("", "needs 1 to"),
        pytest.param("#" * (caps.SETTINGS_BYTES + 1), "over the limit", id="huge"),
    ],
)
def test_a_bad_probe_file_is_refused_before_any_prompt(engine, text, cause):
    server = engine()
    Path("probe.toml").write_text(text)
    with pytest.raises(canary.UsageError, match=cause):
        canary.scan(server.url, probe="probe.toml")
    assert server.engine.prompt_lengths == []


def test_a_probe_saved_on_windows():
    Path("plain.toml").write_text(CROWD)
    Path("notepad.toml").write_text(CROWD, encoding="utf-8-sig", newline="\r\n")
    Path("wide.toml").write_text(CROWD, encoding="utf-16")
    assert load_probe("notepad.toml").steps == load_probe("plain.toml").steps
    with pytest.raises(canary.UsageError, match="save it as UTF-8"):
        load_probe("wide.toml")


def test_a_wrong_url():
    assert refusal("scan", "localhost:8000")[0] == 2
    code, output = refusal("scan", f"http://127.0.0.1:{free_port()}")
    assert code == 5
    assert "connection refused" in output


def test_a_wrong_key(engine):
    code, output = refusal("scan", engine(keys=["right"]).url)
    assert code == 5
    assert "CANARY_API_KEY" in output


def test_a_flag_is_named_as_it_was_typed(mock):
    assert refusal("scan", mock().url, "--max-cost", -1) == (
        2,
        "canary: --max-cost: Input should be greater than 0\n",
    )


def test_several_models_need_a_choice(mock):
    server = mock(pages={"/v1/models": {"data": [{"id": "a"}, {"id": "b\x1b[2J"}]}})
    assert refusal("scan", server.url) == (
        2,
        "canary: the engine serves several models; pass --model '*' for all, "
        "or one of a and b\ufffd[2J\n",
    )


def test_a_run_folder_is_never_overwritten(engine, leak_run):
    before = (leak_run.path / "history.jsonl").read_bytes()
    assert refusal("scan", engine().url, "--out", leak_run.path)[0] == 2
    assert (leak_run.path / "history.jsonl").read_bytes() == before


def test_a_closed_pipe_neither_ends_the_run_nor_changes_its_exit_code(engine):
    command = [*CANARY, "scan", engine("stale-pages").url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as scan:
        scan.stdout.close()
    assert scan.returncode == 3
