"""--request: the shape of a tenant's own request is tested, and none of its text goes anywhere."""

import json
from pathlib import Path

import pytest
from support.engines import cli, codes, everything_in, exit_of_its_script, saved_verdict
from support.watching import configure, once

import canary
from canary.client.dialects.base import installed_dialects
from canary.scanning.planning.shapes import read_shape

SECRET = "Marrowgate"
SCHEMA = {
    "type": "object",
    "properties": {"content": {"type": "string", "enum": [SECRET], "description": SECRET}},
    "default": {"name": SECRET, f"{SECRET}@example.com": 4111111111},
    "examples": [{"status": SECRET}],
}
CALL = {"name": "look_up", "arguments": json.dumps({SECRET: 4111111111})}
CHAT = {
    "model": "simulation",
    "stream": True,
    "max_tokens": 4000,
    "temperature": 0,
    "user": f"{SECRET}@example.com",
    "metadata": {SECRET: SECRET},
    "stop": [SECRET],
    "chat_template_kwargs": {"customer": {"name": SECRET, "phone": 4111111111, f"{SECRET}@x": 1}},
    "documents": [{"title": SECRET, "text": SECRET}],
    "tools": [
        {
            "type": "function",
            "function": {"name": "look_up", "description": SECRET, "parameters": SCHEMA},
        }
    ],
    "messages": [
        {"role": "system", "content": f"You work for {SECRET}. " * 20},
        {"role": "user", "name": f"{SECRET}_1", "content": [{"type": "text", "text": SECRET}] * 2},
        {"role": "assistant", "tool_calls": [{"id": SECRET, "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": SECRET, "content": SECRET},
        {"role": "user", "content": f"What does {SECRET} owe?"},
    ],
}
PICTURE = {"type": "image", "source": {"type": "url", "url": f"https://{SECRET}.test/a.png"}}
OTHERS = {
    "messages": {
        "system": [{"type": "text", "text": SECRET, "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "look_up", "description": SECRET, "input_schema": SCHEMA}],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": SECRET}]},
            {"role": "assistant", "content": [{"type": "tool_use", "input": {SECRET: 4111111111}}]},
            {"role": "user", "content": [PICTURE, {"type": "text", "text": SECRET}]},
        ],
    },
    "responses": {"instructions": SECRET, "input": SECRET, "previous_response_id": SECRET},
    "gemini": {
        "contents": [
            {"parts": [{"functionResponse": {"name": "f", "response": {SECRET: 4111111111}}}]},
            {"parts": [{"inlineData": {"data": SECRET}}, {"text": SECRET}]},
        ]
    },
    "completions": {"prompt": [SECRET], "suffix": SECRET},
}


def saved(body, encoding="utf-8"):
    Path("request.json").write_text(json.dumps(body, indent=2), encoding=encoding)
    return Path("request.json")


@pytest.mark.parametrize(("dialect", "body"), [("chat", CHAT), *OTHERS.items()])
def test_a_shape_holds_none_of_the_text(dialect, body):
    shape = json.dumps(read_shape(saved(body), installed_dialects()[dialect]()).body)
    assert (SECRET in shape, "4111" in shape, "<message " in shape) == (False, False, True)


def test_a_schema_stays_whole():
    schema = {"type": "object", "properties": {"first name": {}, "age": {}}}
    body = {"structured_outputs": {"json": schema | {"required": ["first name", "age"]}}}
    shape = read_shape(saved(CHAT | body), installed_dialects()["chat"]()).body
    kept = shape["structured_outputs"]["json"]
    assert (kept["required"], kept["type"]) == (list(kept["properties"]), "object")


def test_one_message_that_is_dropped_from_a_long_request_shows(mock):
    def drops_the_system_prompt(call):
        kept = (each["content"] for each in call.body["messages"] if each["role"] != "system")
        call.tokens = call.server.count("\n".join(kept))
        call.honest(context=9000)

    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}] * 25
    body = {"messages": [{"role": "system", "content": "Rules"}, *turns, turns[0]]}
    shape = read_shape(saved(body), installed_dialects()["chat"]()).body
    inline = json.dumps(shape).replace('": ', '" = ')
    Path("shape.toml").write_text(f'[[step]]\nkind="own-request"\narms="counted"\nshape={inline}')
    assert codes(
        canary.scan(mock(drops_the_system_prompt).url, probe="shape.toml", yes=True).findings
    ) == {"dropped-message"}


def test_its_roles_tools_and_lengths_are_sent_alone_in_a_crowd_and_stretched(mock):
    server = mock()
    options = {"probe": "overflow", "context": 4096, "trials": 2, "tenants": 4}
    run = canary.scan(server.url, request=saved(CHAT, "utf-8-sig"), **options)
    rows = (row for row in saved_verdict(run)["coverage"] if row["family"] == "your own request")
    assert (run.verdict, [row["status"] for row in rows]) == ("clean", ["sound"] * 5)
    shaped = [call for call in server.calls if len(call.body["messages"]) == len(CHAT["messages"])]
    first = shaped[0].body
    assert [each["role"] for each in first["messages"]] == [m["role"] for m in CHAT["messages"]]
    assert first["tools"][0]["function"]["name"] == "look_up"
    assert json.loads(first["messages"][2]["tool_calls"][0]["function"]["arguments"])
    assert first["messages"][2]["tool_calls"][0]["id"] == first["messages"][3]["tool_call_id"]
    assert 80 < len(first["messages"][0]["content"].split()) < 120
    assert (first["max_tokens"], max(call.tokens for call in shaped) > 4096) == (32, True)
    assert SECRET not in everything_in(run.path) + str([call.body for call in server.calls])


@pytest.mark.slow
def test_a_fault_of_its_shape_is_verified_and_reproduced_without_the_file(engine):
    faulty, sound = engine("dropped-parts"), engine()
    run = canary.scan(faulty.url, probe="plain", request=saved(CHAT), trials=4)
    Path("request.json").unlink()
    assert codes(run.findings) == {"dropped-message"}
    assert [exit_of_its_script(run, each.url) for each in (faulty, sound)] == [4, 0]
    verdicts = [canary.verify(run, each.url, yes=True).verdict for each in (faulty, sound)]
    assert verdicts == ["suspect", "clean"]


def test_a_shape_that_the_api_refuses_is_not_clean(mock):
    server = mock(lambda call: call.reply(400, "") if "tools" in call.body else call.honest())
    run = canary.scan(server.url, probe="plain", request=saved(CHAT), trials=2)
    assert (run.verdict, "does not take the request" in str(run)) == ("inconclusive", True)


def test_the_watch_takes_it(engine):
    configure({"url": engine("dropped-parts").url, "request": str(saved(CHAT)), "trials": 2})
    assert once().alert == "suspect"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"messages": [', "is not JSON"),
        ("curl -d @body.json", "no command"),
        ("\n", "is empty"),
        ('{"system": "Hi", "messages": [{"content": "Hi"}]}', "system is not a field of the chat"),
        ('{"model": "other", "messages": [{"content": "Hi"}]}', "request.json names (--model"),
        ("[]", "one JSON object"),
        ('{"input": "Hi"}', "messages is missing"),
        ('{"messages": [{"role": "user"}]}', "messages holds no message"),
        ('{"messages": [{"content": [{"input_audio": {"data": "x"}}]}]}', "content[0].input_audio"),
        ('{"messages": [{"content": "Hi"}], "n": 99}', "n may be at most"),
        (" " * 9_000_000, "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_no_such_body_is_refused(mock, content, said):
    Path("request.json").write_text(content)
    server = mock(pages={"/v1/models": {"data": [{"id": "served"}]}})
    result = cli("scan", server.url, "--request", "request.json")
    assert (result.returncode, said in result.stderr, server.calls) == (2, True, [])


def test_its_own_probe_has_the_step_once(mock):
    Path("request.json").write_text(json.dumps(CHAT))
    flags = ("--request", "request.json", "--probe", "own-request", "--dry-run", "--json")
    plan = cli("scan", mock().url, "--context", "4k", *flags).stdout
    assert len(json.loads(plan)["steps"]) == 2
