"""What engines say about their limits, and the deploy check that rests on it."""

import asyncio
from pathlib import Path

import pytest
from support.engines import cli, free_port

from canary.config.options import Options
from canary.preflight import preflight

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


def test_a_node_that_is_down_is_not_passed_over(mock):
    down = f"http://127.0.0.1:{free_port()}"
    result = cli("preflight", mock(pages=sglang("0.5.22")).url, down)
    assert result.returncode == 5
    assert "role prefill, SGLang 0.5.22, pool 4,608, context 4,096" in result.stdout
    assert "connection refused" in result.stdout
    assert cli("preflight", mock(pages=ROUTER).url, down).returncode == 4


def test_a_page_that_is_rate_limited_is_asked_for_again(mock):
    replies = iter([(429, ""), (200, {"default_generation_settings": {"n_ctx": 1024}})])
    server = mock(pages={"/props": lambda call: call.reply(*next(replies))})
    assert asyncio.run(preflight([server.url], Options())).exit_code == 0
