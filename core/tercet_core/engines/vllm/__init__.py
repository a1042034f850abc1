"""The driver for `engine: vllm`. Start at `driver.py`."""
