"""The tiers below a back end's own memory: warm (host memory) and cold (disk). All models share them."""
