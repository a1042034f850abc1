"""Models: their architectures, `config.json`, files, memory needs and token masks."""
