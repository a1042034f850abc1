"""The vLLM client: token ids through `/v1/completions`, and a handoff that the gateway arranges."""
