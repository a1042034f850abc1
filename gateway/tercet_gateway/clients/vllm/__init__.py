"""vLLM servers as workers: token ids through `/v1/completions`, and a handoff that the gateway arranges."""
