"""The dimensions of well-known models, so that planning for them needs no network."""

from typing import Any

Fields = dict[str, Any]


def _dense(
    family: str, layers: int, hidden: int, mlp: int, heads: int, vocabulary: int, context: int
) -> Fields:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


def _llama(layers: int, hidden: int, mlp: int) -> Fields:
    return _dense("llama", layers, hidden, mlp, hidden // 128, 128_256, 131_072)


def _experts(routed: int, chosen: int, width: int, shared: int = 0, dense_layers: int = 0) -> Fields:
    return {
        "n_routed_experts": routed,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "n_shared_experts": shared,
        "first_k_dense_replace": dense_layers,
    }


def _latent(query_rank: int, key_size: int, value_size: int) -> Fields:
    sizes = {"q_lora_rank": query_rank, "qk_nope_head_dim": key_size, "v_head_dim": value_size}
    return sizes | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


_FP8 = {"quantization_config": {"quant_method": "fp8"}}
_DEEPSEEK = {
    **_dense("deepseek_v3", 61, 7168, 18_432, 128, 129_280, 163_840),
    **_latent(1536, 128, 128),
    **_experts(256, 8, 2048, shared=1, dense_layers=3),
    **_FP8,
}
_KIMI = {
    **_dense("kimi_k2", 61, 7168, 18_432, 64, 163_840, 262_144),
    **_latent(1536, 128, 128),
    **_experts(384, 8, 2048, shared=1, dense_layers=1),
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "config_groups": {"experts": {"weights": {"num_bits": 4, "group_size": 32}}},
        "ignore": ["self_attn", "shared_experts", "mlp"],
    },
}
_GLM = {
    **_dense("glm_moe_dsa", 78, 6144, 12_288, 64, 154_880, 202_752),
    **_latent(2048, 192, 256),
    **_experts(256, 8, 2048, shared=1, dense_layers=3),
    **{"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128},
}
_GPT_OSS = {
    **_dense("gpt_oss", 36, 2880, 2880, 64, 201_088, 131_072),
    **_experts(128, 4, 2880),
    "head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4", "ignore": ["self_attn"]},
}
_MINIMAX = _dense("minimax_m2", 62, 3072, 1536, 48, 200_064, 196_608) | _experts(256, 8, 1536) | _FP8
_QWEN3_MOE = {
    **_dense("qwen3_moe", 94, 4096, 12_288, 64, 151_936, 40_960),
    **_experts(128, 8, 1536),
    "num_key_value_heads": 4,
}
_QWEN35 = {
    **_dense("qwen3_5_moe_text", 60, 4096, 1024, 32, 248_320, 262_144),
    **_experts(512, 10, 1024, shared=1),
    **{"num_key_value_heads": 2, "head_dim": 256, "full_attention_interval": 4},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 64, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32"},
}
PRESETS: dict[str, tuple[str, Fields]] = {
    "llama-3.1-8b": ("meta-llama/Llama-3.1-8B-Instruct", _llama(32, 4096, 14_336)),
    "llama-3.1-70b": ("meta-llama/Llama-3.1-70B-Instruct", _llama(80, 8192, 28_672)),
    "llama-3.1-405b": ("meta-llama/Llama-3.1-405B-Instruct", _llama(126, 16_384, 53_248)),
    "deepseek-r1": ("deepseek-ai/DeepSeek-R1", _DEEPSEEK),
    "deepseek-v3": ("deepseek-ai/DeepSeek-V3", _DEEPSEEK),
    "glm-5": ("zai-org/GLM-5", _GLM),
    "gpt-oss-120b": ("openai/gpt-oss-120b", _GPT_OSS),
    "kimi-k2.5": ("moonshotai/Kimi-K2.5", _KIMI),
    "minimax-m2.5": ("MiniMaxAI/MiniMax-M2.5", _MINIMAX),
    "minimax-m2.7": ("MiniMaxAI/MiniMax-M2.7", _MINIMAX | {"max_position_embeddings": 204_800}),
    "qwen3-32b": ("Qwen/Qwen3-32B", _dense("qwen3", 64, 5120, 25_600, 64, 151_936, 40_960)),
    "qwen3-235b-a22b": ("Qwen/Qwen3-235B-A22B", _QWEN3_MOE),
    "qwen3.5-397b-a17b": ("Qwen/Qwen3.5-397B-A17B", _QWEN35),
}
"""Each one's hub id, and the keys of a config with its sizes."""
