"""A real SmolLM2 or SmolLM3 model over a pool of KV slots that is never cleared."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jinja2
import torch
from linear import Linear
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn import functional

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
NOWHERE = 0  # a slot, and a row of the table, that no request reads
BATCH_SIZES = (4, 8, 16, 32, 64, 128, 256, 384)  # a GPU records a graph for each

# Takes the layer's number and the new tokens' queries, keys and values.
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

torch.set_grad_enabled(False)


def tensor(values: list) -> torch.Tensor:
    return torch.tensor(values, device=DEVICE)


class Layer(NamedTuple):
    first_norm: torch.Tensor
    query_key_value: Linear
    output: Linear
    second_norm: torch.Tensor
    gate_and_up: Linear
    down: Linear


class Chat:
    """The model's tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if (own := folder / "chat_template.jinja").exists():
            source = own.read_text()
        else:
            source = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        self._template = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(
            re.sub(r"{% (end)?generation %}", "", source), {"strftime_now": time.strftime}
        )

    def encode(self, messages: list[dict], *, thinks: bool, tools: list | None) -> list[int]:
        text = self._template.render(
            messages=messages, tools=tools, add_generation_prompt=True, enable_thinking=thinks
        )
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


class Model:
    """`table[row, position]` names the slot that a request reads at that position."""

    def __init__(self, folder: Path, slots: int, longest: int, *, four_bits: bool) -> None:
        config = json.loads((folder / "config.json").read_text())
        dtype = torch.bfloat16 if ON_GPU or four_bits else torch.float32
        self.end = config["eos_token_id"]
        self._heads, self._kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self._width, self._epsilon = config["hidden_size"] // self._heads, config["rms_norm_eps"]
        layers = config["num_hidden_layers"]
        self._rotates = config.get("no_rope_layers", [1] * layers)
        self._load(folder, layers, dtype, four_bits=four_bits and not ON_GPU)

        steps = torch.arange(0, self._width, 2, device=DEVICE) / self._width
        angles = torch.arange(longest, device=DEVICE)[:, None] * config["rope_theta"] ** -steps
        self._cos = torch.cat([angles.cos(), angles.cos()], 1).to(dtype)
        self._sin = torch.cat([-angles.sin(), angles.sin()], 1).to(dtype)
        shape = layers, slots, self._kv_heads, self._width
        self.keys = torch.zeros(shape, device=DEVICE, dtype=dtype)
        self.values = torch.zeros_like(self.keys)
        self.table = torch.zeros(BATCH_SIZES[-1] + 1, longest, device=DEVICE, dtype=torch.long)
        self._graphs = {size: self._record(size) for size in BATCH_SIZES} if ON_GPU else {}

    def _load(self, folder: Path, layers: int, dtype: torch.dtype, *, four_bits: bool) -> None:
        weights = {
            name: weight.to(DEVICE, dtype)
            for file in folder.glob("*.safetensors")
            for name, weight in load_file(file).items()
        }

        def joined(layer: int, *names: str) -> torch.Tensor:
            return torch.cat([weights.pop(f"model.layers.{layer}.{name}.weight") for name in names])

        def linear(layer: int, *names: str) -> Linear:
            return Linear(joined(layer, *names), four_bits=four_bits)

        self._embedding = weights["model.embed_tokens.weight"]
        self._last_norm = weights["model.norm.weight"]
        self._head = Linear(self._embedding, four_bits=four_bits)
        self._layers = [
            Layer(
                joined(n, "input_layernorm"),
                linear(n, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                linear(n, "self_attn.o_proj"),
                joined(n, "post_attention_layernorm"),
                linear(n, "mlp.gate_proj", "mlp.up_proj"),
                linear(n, "mlp.down_proj"),
            )
            for n in range(layers)
        ]

    def prefill(self, tokens: list[int], slots: torch.Tensor) -> torch.Tensor:
        """Reads the prompt rightly, writes its KV to `slots`, and returns the next logits."""

        def attend(layer, queries, keys, values):
            by_head = (each.transpose(0, 1)[None] for each in (queries, keys, values))
            read = functional.scaled_dot_product_attention(
                *by_head, is_causal=True, enable_gqa=True
            )
            return read[0].transpose(0, 1)

        positions = torch.arange(len(tokens), device=DEVICE)
        return self._logits(self._forward(tensor(tokens), positions, slots, attend)[-1:])

    def step(self, tokens: list[int], positions: list[int], rows: list[int]) -> torch.Tensor:
        """Returns the next logits of each row, from whatever its slots hold."""
        if not ON_GPU:
            return self._step(tensor([tokens, positions, rows]))
        size = next(size for size in BATCH_SIZES if size >= len(rows))
        graph, inputs, logits = self._graphs[size]
        padding = [NOWHERE] * (size - len(rows))
        inputs.copy_(torch.tensor([each + padding for each in (tokens, positions, rows)]))
        graph.replay()
        return logits[: len(rows)]

    def _record(self, size: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor]:
        inputs = torch.zeros(3, size, device=DEVICE, dtype=torch.long)
        self._step(inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = self._step(inputs)
        return graph, inputs, logits

    def _step(self, inputs: torch.Tensor) -> torch.Tensor:
        tokens, positions, rows = inputs

        def attend(layer, queries, *_):
            keys, values = self.keys[layer], self.values[layer]
            if ON_GPU:
                import paged_attention

                return paged_attention.attend(queries, keys, values, self.table, rows, positions)
            results = []
            for query, row, position in zip(
                queries, rows.tolist(), positions.tolist(), strict=True
            ):
                slots = self.table[row, : position + 1]
                read = functional.scaled_dot_product_attention(
                    query.view(1, self._kv_heads, -1, self._width),
                    keys.index_select(0, slots).transpose(0, 1)[None],
                    values.index_select(0, slots).transpose(0, 1)[None],
                )
                results.append(read.flatten())
            return torch.stack(results)

        return self._logits(self._forward(tokens, positions, self.table[rows, positions], attend))

    def _forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        hidden = self._embedding[tokens]
        cos, sin = self._cos[positions, None], self._sin[positions, None]
        for number, layer in enumerate(self._layers):
            heads = layer.query_key_value(self._normed(hidden, layer.first_norm))
            heads = heads.view(len(hidden), -1, self._width)
            rotated, values = heads.split([self._heads + self._kv_heads, self._kv_heads], 1)
            if self._rotates[number]:
                rotated = torch.addcmul(rotated * cos, rotated.roll(self._width // 2, -1), sin)
            queries, keys = rotated.split([self._heads, self._kv_heads], 1)
            self.keys[number, slots], self.values[number, slots] = keys, values
            read = attend(number, queries, keys, values).reshape(len(hidden), -1)
            hidden = hidden + layer.output(read)
            gate, up = layer.gate_and_up(self._normed(hidden, layer.second_norm)).chunk(2, -1)
            hidden = hidden + layer.down(functional.silu(gate) * up)
        return hidden

    def _normed(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(hidden, hidden.shape[-1:], weight, self._epsilon)

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(self._normed(hidden, self._last_norm)).float()
