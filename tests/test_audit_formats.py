"""Each format of log, and tables as people export them."""

import gzip
import json
from datetime import datetime
from pathlib import Path

import pytest
from support.engines import cli, everything_in
from support.logs import NODES, START, TRUTH, as_csv, as_lines, as_parquet, grades, request, traffic

import canary

ROWS = [request(0, 9000), request(1, 681_280), request(2, 700_000, status=400)]
EPOCH = START.timestamp()


def epoch(row):
    return datetime.fromisoformat(row["time"]).timestamp()


def assert_as_the_rows_say(log, **options):
    audit = canary.audit(log, pool="681k", **options)
    [affected], [exposed] = audit.affected.itertuples(), audit.exposed.itertuples()
    assert (affected.request_id, affected.user, affected.prompt_tokens) == ("r1", "u1", 681_280)
    assert affected.time.timestamp() == EPOCH + 10
    assert (exposed.request_id, exposed.user, audit.exit_code) == ("r0", "u0", 4)
    return audit


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffAugust's requests\r\n\r\nTime;Request ID;USER;Prompt Tokens;Status;\r\n"
        "2026-08-01 00:00:00 UTC;r0;u0;9,000;OK;\r\n;;;;;\r\n"
        "2026-08-01 02:00:10+02:00;r1;u1;681,280;200 OK;\r\n"
        "2026-08-01T00:00:20Z;r2;u2;700 000;error;",
        f"status\ttime\tid\tuser\tinput_tokens\n200.0\t{EPOCH}\tr0\tu0\t9000.0\n"
        f"200\t{EPOCH + 10:.0f}000\tr1\tu1\t681280\n413\t{EPOCH + 20:.0f}000000000\tr2\tu2\t7e5\n",
        json.dumps(ROWS, indent=2),
        json.dumps({"data": ROWS}),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_table_as_people_export_it(text, pack):
    Path("export").write_bytes(pack(text.encode()))
    assert "Note           export" not in str(assert_as_the_rows_say("export"))


@pytest.mark.parametrize(
    "columns",
    [
        "*",
        "* REPLACE (epoch(time) AS time, status = 200 AS status)",
        "* REPLACE (epoch_ns(time) AS time, if(status = 200, 'Success', 'failure') AS status)",
        "* REPLACE (time::TEXT AS time, format('{:,}', prompt_tokens) AS prompt_tokens)",
    ],
)
def test_parquet(columns):
    assert_as_the_rows_say(as_parquet(ROWS, columns, "day [1].parquet"))


def test_parquet_in_place_gives_what_the_same_rows_give_as_text():
    rows = traffic()
    parts = [as_parquet(rows[:300], name="a.parquet"), as_parquet(rows[300:], name="b.parquet")]
    in_place, as_text = canary.audit(parts, pool=1000), canary.audit(as_csv(rows), pool=1000)
    assert in_place.affected.equals(as_text.affected)
    assert in_place.exposed.equals(as_text.exposed)


def test_other_names_and_a_second_table():
    rows = [
        {"at": r["time"], "id": r["request_id"], "use": {"in": r["prompt_tokens"]}} for r in ROWS
    ]
    log = as_lines([row | {"http": old["status"]} for row, old in zip(rows, ROWS, strict=True)])
    column = ["time=at", "prompt_tokens=use.in", "status=http"]
    assert_as_the_rows_say([log, as_csv(ROWS)], column=column)


@pytest.mark.parametrize("write", [as_csv, as_parquet])
def test_a_time_with_no_zone_is_not_guessed_in_silence(write):
    log = write([row | {"time": row["time"][:19].replace("T00", " 02")} for row in ROWS])
    assert "no zone, so UTC was assumed" in str(canary.audit(log, pool="681k"))
    assert "no zone" not in str(assert_as_the_rows_say(log, timezone="Europe/Oslo"))


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"prompt_tokens": "681.280"}, [], "line 2: 681.280 may have a decimal point"),
        ({"time": "01/08/2026 10:00"}, [], "does not begin with its year"),
        ({}, ["--column", "user=who"], "has no column who"),
        ({}, ["--column", "tokens=n"], "is not a field"),
        ({}, ["--since", "last week"], "is not a time"),
        ({}, ["--timezone", "Mars"], "--timezone"),
        ({}, ["--run", "."], "pass one"),
        ({}, ["--model", "glm"], "no model 'glm'"),
        ({}, ["--sql", "postgress"], "did you mean 'postgres'"),
        ({}, ["missing.csv"], "cannot read missing.csv"),
    ],
)
def test_bad_input_is_named(change, flags, message):
    result = cli("audit", as_csv([ROWS[0] | change]), "--pool", "681k", *flags)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a private word,12\n", "has no column time"),
        (b"PAR1 a private word", "is damaged"),
        ("time,private".encode("utf-16"), "is not UTF-8"),
        (b'{"a private\n word', "neither one document nor JSON Lines"),
    ],
)
def test_a_file_that_is_no_log_is_not_quoted(content, message):
    Path("file").write_bytes(content * 2)
    with pytest.raises(canary.UsageError, match=message) as raised:
        canary.audit("file")
    assert "private" not in str(raised.value)


def test_litellm_spend_logs():
    def spent(row, **fields):
        return {
            "request_id": row["request_id"],
            "call_type": "acompletion",
            "api_key": "sk-a-raw-key-0123456789",
            "prompt_tokens": row["prompt_tokens"],
            "startTime": row["time"],
            "user": "default_user_id",
            "end_user": row["user"],
            "cache_hit": "False",
            "metadata": json.dumps({"usage_object": {"prompt_tokens_details": None}}),
            "status": "success" if row["status"] == 200 else "failure",
        } | fields

    replayed = spent(request(3, 700_000), cache_hit="True", end_user="")
    embedded = spent(request(4, 700_000), call_type="aembedding")
    audit = assert_as_the_rows_say(as_csv([*map(spent, ROWS), replayed, embedded]))
    assert "(LiteLLM)" in str(audit)
    assert "sk-a-raw" not in everything_in(audit.path)


def test_cloudflare_ai_gateway():
    logs = [
        {
            "id": row["request_id"],
            "created_at": row["time"],
            "tokens_in": row["prompt_tokens"],
            "status_code": row["status"],
            "success": row["status"] == 200,
            "cached": row["request_id"] == "r3",
            "metadata": json.dumps({"userId": row["user"]}),
        }
        for row in [*ROWS, request(3, 700_000)]
    ]
    assert_as_the_rows_say(as_lines([{"success": True, "result": [log]} for log in logs]))


@pytest.mark.parametrize("tokens", ["gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"])
def test_opentelemetry_spans(tokens):
    def attributes(row):
        return {"gen_ai.response.id": row["request_id"], "user.id": row["user"]} | {
            tokens: str(row["prompt_tokens"])
        }

    otlp = [
        {
            "startTimeUnixNano": f"{epoch(row):.0f}000000000",
            "attributes": [
                {"key": key, "value": {"stringValue": value}}
                for key, value in attributes(row).items()
            ],
            "status": {} if row["status"] == 200 else {"code": 2},
        }
        for row in ROWS
    ]
    batch = {"resourceSpans": [{"scopeSpans": [{"spans": [{"name": "GET /health"}, *otlp]}]}]}
    assert_as_the_rows_say(as_lines([batch]))
    from_the_sdk = [
        {
            "context": {"span_id": "0x1"},
            "start_time": row["time"],
            "attributes": attributes(row),
            "status": {"status_code": "UNSET" if row["status"] == 200 else "ERROR"},
        }
        for row in ROWS
    ]
    assert_as_the_rows_say(as_lines(from_the_sdk))


def events_of(log):
    lines = gzip.decompress(log.read_bytes()).decode().splitlines()
    return [json.loads(line[22:]) for line in lines if '"request.finished"' in line]


def as_text(event):
    fields = ", ".join(f"{name}={value!r}" for name, value in event["obj"].items())
    return f"[2026-12-25 19:13:18] Finish: obj=GenerateReqInput({fields}), out={event['out']!r}"


@pytest.mark.parametrize(
    "write",
    [
        as_text,
        lambda event: f"2026-12-25T19:13:18Z stdout F [2026-12-25 19:13:18] {json.dumps(event)}",
        lambda event: json.dumps(
            {"request_parameters": json.dumps(event["obj"]), **event["out"]["meta_info"]}
        ),
    ],
)
def test_sglang_in_its_other_forms_and_rotated(write):
    for log in NODES:
        lines = [f"{write(event)}\n" for event in events_of(log)]
        Path(f"{log.stem}.1").write_text("".join(lines[:40]))
        Path(log.stem).write_text("".join(lines[40:]))
    audit = canary.audit(Path().glob("*.log*"), decode_pool=2600)
    assert grades(audit) == dict.fromkeys(TRUTH, "certain")
    assert set(audit.exposed.request_id) == set(canary.audit(NODES).exposed.request_id)


@pytest.mark.parametrize("row", ['r0,200,9,"acme\n1785542401,r1,200,9,private', "r0,200,681,280,"])
def test_a_row_that_has_slipped_is_not_read(row):
    Path("log.csv").write_text(f"time,id,status,prompt_tokens,user\n1785542400,{row}\n")
    audit = canary.audit("log.csv", pool=5)
    assert (audit.verdict, len(audit.affected)) == ("inconclusive", 0)
    assert "private" not in everything_in(audit.path)


@pytest.mark.parametrize("write", [as_csv, as_lines])
def test_a_table_with_columns_like_those_of_another_format(write):
    pasted = "My log:\n[2026-08-01 10:00:00] Prefill batch"
    extras = {"start_time": "", "call_type": "chat", "span_id": "1", "data": [1], "prompt": pasted}
    assert_as_the_rows_say(write([row | extras for row in ROWS]))


def test_parquet_with_nan_or_a_struct():
    columns = "* REPLACE (if(status = 200, prompt_tokens, 'NaN'::DOUBLE) AS prompt_tokens)"
    assert_as_the_rows_say(as_parquet(ROWS, columns))
    log = as_parquet(ROWS, "* REPLACE ({'id': user, 'key': 'sk-private'} AS user)")
    assert "private" not in everything_in(canary.audit(log, pool="681k").path)
    assert_as_the_rows_say(log, column="user=user.id")
