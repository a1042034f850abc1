"""Tiny seeded checkpoints of each family, written by transformers, with a tokenizer and a chat template."""

import json
from pathlib import Path

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
END_OF_TURN = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TINY_CONFIG = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": END_OF_TURN,
    "pad_token_id": None,
}
_CORPUS = (
    "The quick brown fox jumps over the lazy dog, and then the dog thinks about what that means for them. "
    "A user asks a question, the system listens, and the assistant answers in short plain sentences."
)


def write_checkpoint(
    folder, family="llama", *, seed=0, dtype="bfloat16", shard_size="1GB", hub_names=True, **config
):
    """Write a model to `folder` and return its path.

    `dtype` is bfloat16, float16 or float32. A `shard_size` such as "40KB" gives several files. Without
    `hub_names`, tensors are saved as transformers 5 holds them. Other keywords override `TINY_CONFIG`.
    Importing transformers takes seconds, so share the result between tests.
    """
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    settings = transformers.AutoConfig.for_model(family, **(TINY_CONFIG | config))
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    _randomise(model, torch.Generator().manual_seed(seed))
    model.to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=hub_names)
    write_tokenizer(folder, settings.vocab_size)
    return Path(folder)


def _randomise(model, generator):
    """With transformers' own small weights attention is nearly uniform, which would hide mistakes in RoPE."""
    transposed = model.config.model_type == "gpt_oss"
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.normal_(1.0, 0.2, generator=generator)
        elif name.endswith("bias"):
            parameter.data.normal_(0.0, 0.5, generator=generator)
        elif name.endswith("sinks"):
            parameter.data.normal_(3.0, 1.0, generator=generator)
        else:
            gain = 1.5 if any(part in name for part in ("q_proj", "k_proj", "embed", "lm_head")) else 1.0
            inputs = parameter.shape[1 if transposed else -1]
            parameter.data.normal_(0.0, gain * inputs**-0.5, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0.0, 0.2, generator=generator)


def write_tokenizer(folder, vocabulary_size=TINY_CONFIG["vocab_size"]):
    """Byte-level BPE, so any text encodes. It has at least 259 tokens: the special ones and the bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[END_OF_TURN],
        "chat_template": CHAT_TEMPLATE,
    }
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(settings))
