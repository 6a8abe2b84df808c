"""What engines say about their limits, and the deploy check that rests on it."""

import asyncio
import itertools
from pathlib import Path

import pytest
from support.engines import cli, free_port

import canary
from canary.config.options import Options
from canary.scanning.planning.plan import make_plan
from canary.scanning.preflight import preflight

CAPTURES = Path(__file__).parent / "wire_captures"


def captured(name):
    return (CAPTURES / f"{name}.http").read_text()


def sglang(version, pool=4608, role="prefill"):
    dump = {"version": version, "max_total_num_tokens": pool, "disaggregation_mode": role}
    return {"/server_info": dump, "/v1/models": {"data": [{"id": "m", "max_model_len": 4096}]}}


def vllm(labels):
    return {
        "/metrics": f"vllm:cache_config_info{{{labels}}} 1.0\n",
        "/version": {"version": "0.35.0"},
        "/v1/models": {"data": [{"id": "m", "max_model_len": 4096, "owned_by": "vllm"}]},
    }


ROUTER = {"/engine_metrics": captured("sglang-0.5.22_router_engine_metrics_excerpt")}
RANKS = "".join(
    f'sglang:max_total_num_tokens{{tp_rank="{r}"}} {n}\n' for r, n in enumerate([5000, 4000, 6000])
)
MINI_BALANCER = {
    role: [sglang("0.5.22")["/server_info"] | {"context_length": 4096}]
    for role in ("prefill", "decode")
}


@pytest.mark.parametrize(
    ("pages", "exit_code", "nodes"),
    [
        (ROUTER, 4, {("prefill", 1024, 4096), ("decode", 4608, 4096)}),
        ({"/get_server_info": MINI_BALANCER}, 0, {("prefill", 4608, 4096), ("decode", 4608, 4096)}),
        (sglang("0.5.22"), 0, {("prefill", 4608, 4096)}),
        (sglang("0.5.22.post1", pool=4096), 0, {("prefill", 4096, 4096)}),
        (sglang("0.5.22", pool=4095), 4, {("prefill", 4095, 4096)}),
        (sglang("0.5.9"), 4, {("prefill", 4608, 4096)}),
        (sglang("0.5.22rc1"), 4, {("prefill", 4608, 4096)}),
        (sglang("0.5.19", role="null"), 0, {("unified", 4608, 4096)}),
        ({"/metrics": RANKS}, 5, {("unified", 4000, None)}),
        (
            vllm('kv_cache_size_tokens="9000",num_gpu_blocks="1",block_size="16"'),
            0,
            {("unified", 9000, 4096)},
        ),
        (
            vllm('kv_cache_size_tokens="None",num_gpu_blocks="100",block_size="16"'),
            4,
            {("unified", 1600, 4096)},
        ),
        (
            {"/props": {"default_generation_settings": {"n_ctx": 1024}}},
            0,
            {("unified", 1024, 1024)},
        ),
        ({"/api/ps": captured("ollama_ps").partition("\n\n")[2]}, 0, {("unified", 512, 512)}),
        ({"/v1/models": {"data": [{"id": "m", "max_model_len": 4096}]}}, 5, {(None, None, 4096)}),
        (
            {"/v1/models": {"data": 7}, "/props": [1], "/server_info": {"prefill": [3]}},
            5,
            {(None, None, None)},
        ),
    ],
)
def test_preflight(mock, pages, exit_code, nodes):
    server = mock(pages=pages)
    result = asyncio.run(preflight([server.url], Options()))
    assert result.exit_code == exit_code
    assert {(node.role, node.pool, node.context) for node in result.nodes} == nodes
    assert server.calls == []


def rank_states(*pools):
    return {"internal_states": [{"memory_usage": {"token_capacity": pool}} for pool in pools]}


def node_with(role="prefill", pool=4608, version="0.5.22", **fields):
    pages = sglang(version, pool, role)
    return pages | {"/server_info": pages["/server_info"] | fields}


def router(*workers, listed=None, count=None, **metadata):
    """`workers` are those in its metrics, and `listed` those at /workers."""
    lines = [
        f'sglang_{name}{{engine_type="{role}",worker_addr="http://{role}"}} {tokens}\n'
        for role in workers
        for name, tokens in (("max_total_num_tokens", 4608), ("context_len", 4096))
    ]
    entries = [
        {"url": f"http://{role}", "worker_type": role, "metadata": metadata}
        for role in listed or ()
    ]
    return {
        "/engine_metrics": "".join(lines),
        "/get_server_info": {"router_manager": True, "workers_count": count},
        "/workers": {"workers": entries} if listed else None,
    }


BOTH = ("prefill", "decode")
SMALL_RANK = 'sglang:max_total_num_tokens{engine_type="prefill",dp_rank="1"} 3000\n'
PADDING = ("some_other_metric 1" + " " * 1000 + "\n") * 9000


@pytest.mark.parametrize(
    ("pages", "exit_code", "said"),
    [
        (node_with(dp_size=2, **rank_states(4608, 3000)), 4, "1,096 tokens short"),
        (node_with(dp_size=2) | {"/metrics": SMALL_RANK}, 4, "1,096 tokens short"),
        (node_with(dp_size=2, **rank_states(4608, 5000)), 0, "holds"),
        (node_with(dp_size=2, **rank_states(4608)), 5, "1 of its 2 data-parallel ranks"),
        (router(*BOTH, listed=BOTH, count=2), 0, "version is not stated"),
        (router(*BOTH, listed=BOTH, dp_size="2"), 5, "1 of its 2 data-parallel ranks"),
        (router("decode", listed=BOTH), 5, "http://prefill"),
        (router(*BOTH, listed=("prefill@0", "decode@0")), 0, "holds"),
        (router(*BOTH, listed=("prefill@0", "prefill@1", "decode")), 5, "http://prefill@1"),
        (router(*BOTH, count=3), 5, "1 of its 3 workers"),
        (router("decode"), 5, "the prefill workers"),
        (node_with("null", 1024, dcp_size=4, max_req_input_len=4090), 0, "holds"),
        (node_with("null", 1000, dcp_size=2, max_req_input_len=1994), 4, "2,096 tokens short"),
        (node_with("null", 2000, dcp_size=4, max_req_input_len=1994), 4, "2,096 tokens short"),
        (node_with("prefill", 1024, dcp_size=4, max_req_input_len=4090), 4, "short"),
        (node_with(version="0.0.0.dev0"), 0, "version is not stated"),
        ({"/engine_metrics": PADDING + ROUTER["/engine_metrics"]}, 4, "3,072 tokens short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_preflight_passes_all_that_it_has_seen_and_nothing_else(mock, pages, exit_code, said):
    result = asyncio.run(preflight([mock(pages=pages).url], Options()))
    assert result.exit_code == exit_code
    assert said in result.model_dump_json()


DYNAMO = "".join(
    f'dynamo_frontend_model_{name}{{model="{model}"}} {value * size}\n'
    for model, size in (("m", 1), ("other", 2))
    for name, value in (
        ("context_length", 4096),
        ("total_kv_blocks", 50),
        ("kv_cache_block_size", 16),
    )
)
LITELLM = [
    {"model_name": name, "model_info": {"id": name, "max_input_tokens": tokens}}
    for name, tokens in (("m", 4096), ("other", 9000))
]


@pytest.mark.parametrize(
    ("pages", "limits"),
    [
        ({"/metrics": DYNAMO}, {("context", 4096), ("pool", 800)}),
        ({"/model/info": {"data": LITELLM}}, {("context", 4096)}),
        ({"/info": {"max_input_tokens": 4095, "max_total_tokens": 4096}}, {("context", 4095)}),
        ({"/v1/models": {"data": [{"id": "m", "max_input_tokens": 4096}]}}, {("context", 4096)}),
    ],
)
def test_the_limits_that_gateways_publish(mock, pages, limits):
    plan = asyncio.run(make_plan(mock(pages=pages).url, Options(model="m")))
    assert {(hint.limit, hint.tokens) for hint in plan.hints} == limits


@pytest.mark.parametrize(
    "listing",
    [
        {"data": [{"id": "first"}], "has_more": True},
        {"data": [{"id": "base", "lifecycle_status": "generally-available"}]},
    ],
)
def test_a_model_is_not_refused_for_missing_from_a_partial_list(mock, listing):
    plan = asyncio.run(make_plan(mock(pages={"/v1/models": listing}).url, Options(model="m")))
    assert plan.endpoint.model == "m"


def test_a_node_that_is_down_is_not_passed_over(mock):
    down = f"http://127.0.0.1:{free_port()}"
    result = cli("preflight", mock(pages=sglang("0.5.22")).url, down)
    assert result.returncode == 5
    assert "role prefill, SGLang 0.5.22, pool 4,608, context 4,096" in " ".join(
        result.stdout.split()
    )
    assert "connection refused" in result.stdout
    assert cli("preflight", mock(pages=ROUTER).url, down).returncode == 4


def test_a_page_that_is_rate_limited_is_asked_for_again(mock):
    replies = iter([(429, ""), (200, {"default_generation_settings": {"n_ctx": 1024}})])
    server = mock(pages={"/props": lambda call: call.reply(*next(replies))})
    assert asyncio.run(preflight([server.url], Options())).exit_code == 0


def test_llama_server_as_a_router_states_the_slots_of_a_model_or_its_alias(mock):
    def props(call):
        is_named = "model=small" in call.path and "autoload=false" in call.path
        settings = {"default_generation_settings": {"n_ctx": 2048 * is_named}}
        call.reply(200, settings)

    models = {"data": [{"id": "org/small-7b", "aliases": ["small"]}, {"id": "other"}]}
    url = mock(pages={"/props": props, "/v1/models": models}).url
    run = canary.scan(url, model="small", lengths=[300])
    assert (run.verdict, "context 2,048, from /props" in str(run)) == ("clean", True), str(run)


def balanced(*pools, header=None):
    """The metrics of each replica in turn."""
    turns = itertools.cycle(enumerate(pools))

    def page(call):
        number, pool = next(turns)
        call.extra_headers = {header: f"r{number}"} if header else {}
        call.reply(200, f"sglang:max_total_num_tokens{{}} {pool}\n")

    return {"/metrics": page}


@pytest.mark.parametrize(
    ("pages", "options", "exit_code", "said"),
    [
        (balanced(5000, 5000, 5000, 1024), {}, 4, "3,072 tokens short"),
        (balanced(5000, 6000), {}, 5, "nothing names the replicas"),
        (balanced(5000), {"replicas": 4}, 5, "only one replica was seen, of 4"),
        (balanced(5000), {"replica_header": "x-pod"}, 5, "only one replica was seen"),
        (balanced(5000, header="x-pod"), {"replica_header": "x-pod", "replicas": 1}, 0, "r0"),
        (balanced(5000, 6000, header="x-pod"), {"replica_header": "x-pod"}, 0, "r1"),
        (
            balanced(5000, 5000, header="x-pod"),
            {"replica_header": "x-pod", "replicas": 3},
            5,
            "of 3",
        ),
    ],
)
def test_preflight_does_not_pass_a_fleet_on_one_replicas_word(
    mock, pages, options, exit_code, said
):
    result = asyncio.run(preflight([mock(pages=pages).url], Options(context=4096, **options)))
    assert (result.exit_code, said in result.model_dump_json()) == (exit_code, True)


@pytest.mark.parametrize(("blocks", "exit_code"), [(100, 4), (1000, 5)])
def test_dynamos_gauges_can_show_a_small_pool_but_pass_none(mock, blocks, exit_code):
    figures = {"context_length": 4096, "total_kv_blocks": blocks, "kv_cache_block_size": 16}
    page = "".join(f'dynamo_frontend_model_{k}{{model="m"}} {n}\n' for k, n in figures.items())
    url = mock(pages={"/metrics": page}).url
    assert asyncio.run(preflight([url], Options())).exit_code == exit_code
