"""Describes each attention layer of any architecture: its KV, parameters and arithmetic."""

from typing import Any, NamedTuple

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.config import ModelConfig
from tercet_proto.kv_spec import LayerKv

_KNOWN_KINDS = (
    *("full_attention", "sliding_attention", "chunked_attention", "attention"),
    *("deepseek_sparse_attention", "indexed_attention", "minimax_m3_sparse"),
)
_SPARSE_STRIDE = 4
"""In DeepSeek V4, the layers that compress this little pick their entries by an index."""
_NOT_MODELLED = {
    "shares KV between layers": ("num_kv_shared_layers", "kv_source_layers"),
    "has an embedding for each layer": ("hidden_size_per_layer_input",),
    "runs its layers more than once": ("H_cycles", "total_ut_steps"),
    "has another kind of attention": ("kv_channels", "keep_window_size"),
}


class AttentionLayer(NamedTuple):
    """One layer's attention. The index by which sparse attention picks tokens counts as another layer."""

    kv: LayerKv
    parameters: int
    prefill_operations: int
    """For each pair of a query and a key, like `decode_operations`."""
    decode_operations: int
    picked: int | None = None
    """In sparse attention, the most tokens that a position attends to. It stores them all."""
    value_bytes: float | None = None
    """The size of a stored number, if it does not follow the format of the other KV."""
    stride: int = 1
    """How many tokens are compressed into one entry of `kv`. The operations are for each entry."""
    recurrent: bool = False
    """Whether `kv` is a state, which each step also writes back."""

    @property
    def attended(self) -> int | None:
        return self.picked or self.kv.window


def attention_layers(config: ModelConfig) -> tuple[AttentionLayer, ...]:
    """Raises UnsupportedModelError for a kind of attention that it cannot describe."""
    for what, keys in _NOT_MODELLED.items():
        if key := config.first_key(*keys):
            raise UnsupportedModelError(f"it {what} ({key}), which is not modelled")
    if config.first_key("compress_ratios", "compress_rates"):
        return _compressed_layers(config)
    kinds = config.by_layer("layer_types") if config.first_key("layer_types") else []
    if unknown := [kind for kind in kinds if kind not in _KNOWN_KINDS]:
        raise UnsupportedModelError(f"it has layers of the kind {unknown[0]!r}, which is not modelled")
    if config.first_key("block_configs"):
        return _searched_layers(config)
    if config.first_key("kv_lora_rank"):
        return _latent_layers(config)
    layers = [_grouped_layer(_layer_config(config, n), it) for n, it in enumerate(layer_windows(config))]
    return _with_sparse_blocks(config, layers) if config.first_key("sparse_attention_config") else (*layers,)


def layer_windows(config: ModelConfig) -> tuple[int | None, ...]:
    """For each layer, the most tokens that a position attends to. None: all before it."""
    fields, numbers = config.text_fields, range(config.layers)
    if fields.get("layer_types"):
        keys = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
        named = (keys.get(str(kind)) for kind in config.by_layer("layer_types"))
        return tuple(config.count(key) if key else None for key in named)
    if config.model_type == "llama4_text":
        chunk = config.count("attention_chunk_size", 8192)
        return tuple(chunk if (number + 1) % 4 else None for number in numbers)
    enabled = fields.get("use_sliding_window", config.model_type != "llama")
    if not (enabled and fields.get("sliding_window")):
        return (None,) * config.layers
    if fields.get("hybrid_layer_pattern"):
        sliding = [bool(it) for it in config.by_layer("hybrid_layer_pattern")]
    elif period := _full_attention_period(config):
        sliding = [(number + 1) % period > 0 for number in numbers]
    else:
        first = config.count_or_zero("max_window_layers") if fields.get("use_sliding_window") else 0
        sliding = [number >= first for number in numbers]
    return tuple(config.count("sliding_window") if it else None for it in sliding)


def block_part(config: ModelConfig, block: Any, name: str) -> ModelConfig | None:
    """The `attention` or `ffn` of one of Nemotron-NAS's `block_configs`. None if the block has none."""
    part = block.get(name) if isinstance(block, dict) else None
    if not isinstance(part, dict):
        raise UnsupportedModelError(f"its block_configs have no {name}, and no other kind is modelled")
    if part.get("replace_with_linear"):
        raise UnsupportedModelError("it replaces blocks with linear layers, which is not modelled")
    return None if part.get("no_op") else ModelConfig(part, config.label)


def _full_attention_period(config: ModelConfig) -> int:
    usual = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}.get(config.model_type, 0)
    return config.count_or_zero("sliding_window_pattern") or usual


def _grouped(config: ModelConfig, heads: int, kv: LayerKv, projected: int | None = None) -> AttentionLayer:
    """`projected` is how many numbers of KV it computes for a token, if fewer than it reads."""
    sizes = heads * (kv.key_size + kv.value_size)
    parameters = config.hidden_size * (sizes + (kv.values_per_token if projected is None else projected))
    gate = config.hidden_size * heads * kv.value_size if _has_output_gate(config) else 0
    return AttentionLayer(kv, parameters + gate, 2 * sizes, 2 * sizes)


def _has_output_gate(config: ModelConfig) -> bool:
    """Every model with Gated DeltaNet has one, though not all say so."""
    return bool(config.first_key("mla_use_output_gate", "linear_num_value_heads"))


def _grouped_layer(config: ModelConfig, window: int | None) -> AttentionLayer:
    """MiMo gives its sliding layers other sizes, and Gemma 4 its full layers."""
    heads = (window and config.count_or_zero("swa_num_attention_heads")) or config.heads
    kv_heads = config.count_or_zero("swa_num_key_value_heads" if window else "num_global_key_value_heads")
    key_size = config.count_or_zero("swa_head_dim" if window else "global_head_dim") or config.head_size
    value_size = config.count_or_zero(*(["swa_v_head_dim"] if window else []), "v_head_dim") or key_size
    kv = LayerKv(kv_heads or config.kv_heads, key_size, value_size, window)
    one_projection = not window and config.first_key("attention_k_eq_v")
    return _grouped(config, heads, kv, kv.heads * key_size if one_projection else None)


def _layer_config(config: ModelConfig, number: int) -> ModelConfig:
    """transformers 5 writes the keys in which a layer differs under its number, padded with zeros."""
    layers = config.text_fields.get("per_layer_config")
    for name, fields in layers.items() if isinstance(layers, dict) else ():
        if str(name).lstrip("0") == str(number).lstrip("0"):
            return config.with_section(fields)
    return config


def _searched_layers(config: ModelConfig) -> tuple[AttentionLayer, ...]:
    """Nemotron-NAS states each block's own sizes, and leaves attention out of some."""
    parts = (block_part(config, block, "attention") for block in config.by_layer("block_configs"))
    kv_heads = [max(config.heads // part.count("n_heads_in_group"), 1) for part in parts if part]
    if not kv_heads:
        raise UnsupportedModelError("none of its block_configs has attention")
    size = config.head_size
    return tuple(_grouped(config, config.heads, LayerKv(count, size, size)) for count in kv_heads)


def _latent_layers(config: ModelConfig) -> tuple[AttentionLayer, ...]:
    """MLA. Prefill expands the latent to keys and values. Decode uses it as is, with more arithmetic."""
    if any(layer_windows(config)):
        raise UnsupportedModelError("it has latent attention with a sliding window, which is not modelled")
    hidden, heads = config.hidden_size, config.heads
    latent, rotary = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    plain, value = config.count("qk_nope_head_dim"), config.count("v_head_dim")
    queries, query_rank = heads * (plain + rotary), config.count_or_zero("q_lora_rank")
    to_queries = query_rank * (hidden + queries) if query_rank else hidden * queries
    to_kv = hidden * (latent + rotary) + latent * heads * (plain + value)
    layer = AttentionLayer(
        kv=LayerKv.latent(latent, rotary),
        parameters=to_queries + to_kv + heads * value * hidden * (1 + _has_output_gate(config)),
        prefill_operations=2 * heads * (plain + rotary + value),
        decode_operations=2 * heads * (2 * latent + rotary),
    )
    if not (picked := config.count_or_zero("index_topk")):
        return (layer,) * config.layers
    # Each query picks its own tokens, so prefill cannot share an expanded latent either.
    layer = layer._replace(picked=picked, prefill_operations=layer.decode_operations)
    index_heads, size = config.count("index_n_heads"), config.count("index_head_dim")
    index = _index(index_heads, size, query_rank * index_heads * size + hidden * (size + index_heads))
    shared = config.by_layer("indexer_types").count("shared") if config.first_key("indexer_types") else 0
    return (layer,) * config.layers + (index,) * (config.layers - shared)


def _compressed_layers(config: ModelConfig) -> tuple[AttentionLayer, ...]:
    """DeepSeek V4. Each layer has a window. Most also keep one entry for every few tokens before it."""
    hidden, heads, size = config.hidden_size, config.heads, config.head_size
    query_rank, output_rank = config.count("q_lora_rank"), config.count("o_lora_rank")
    to_output = output_rank * (heads * size + config.count("o_groups") * hidden)
    parameters = query_rank * (hidden + heads * size) + hidden * size + to_output
    whole = AttentionLayer(LayerKv(1, size, 0), 2 * hidden * size, 4 * heads * size, 4 * heads * size)
    recent = whole._replace(kv=LayerKv(1, size, 0, config.count("sliding_window")), parameters=parameters)
    index_heads, index_size = config.count("index_n_heads"), config.count("index_head_dim")
    to_index = query_rank * index_heads * index_size + hidden * (4 * index_size + index_heads)
    layers = [recent] * config.layers
    for stride in _strides(config):
        if stride == _SPARSE_STRIDE:
            picked = stride * config.count("index_topk")
            layers.append(whole._replace(parameters=2 * whole.parameters, picked=picked, stride=stride))
            layers.append(_index(index_heads, index_size, to_index)._replace(stride=stride))
        elif stride:
            layers.append(whole._replace(stride=stride))
    return tuple(layers)


def _strides(config: ModelConfig) -> list[int]:
    """transformers writes them by the kind of layer, and DeepSeek for each layer."""
    if config.first_key("compress_ratios"):
        stated = [{"compress_ratios": it} for it in config.by_layer("compress_ratios")]
        return [ModelConfig(it, config.label).count_or_zero("compress_ratios") for it in stated]
    rates = config.with_section(config.text_fields["compress_rates"])
    return [rates.count_or_zero(str(kind)) for kind in config.by_layer("layer_types")]


def _with_sparse_blocks(config: ModelConfig, layers: list[AttentionLayer]) -> tuple[AttentionLayer, ...]:
    """MiniMax M3 picks blocks of tokens in the layers that `sparse_attention_freq` marks."""
    sparse = config.with_section(config.text_fields["sparse_attention_config"])
    marks = sparse.by_layer("sparse_attention_freq")
    picked = sparse.count("sparse_topk_blocks") * sparse.count("sparse_block_size")
    heads, size = sparse.count("sparse_num_index_heads"), sparse.count("sparse_index_dim")
    index = _index(heads, size, config.hidden_size * size * (heads + 1))._replace(value_bytes=2)
    marked = (it._replace(picked=picked) if mark else it for it, mark in zip(layers, marks, strict=True))
    return (*marked, *(index for mark in marks if mark))


def _index(heads: int, size: int, parameters: int) -> AttentionLayer:
    """Its keys are in fp8, and every 128 numbers have a scale in f32."""
    operations = 2 * heads * size
    return AttentionLayer(LayerKv(1, size, 0), parameters, operations, operations, value_bytes=1 + 4 / 128)
