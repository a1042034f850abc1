"""Worker groups, and the drivers that say how each engine runs one. No other package knows an engine by name.

To add an engine, write a folder with an `EngineDriver`, and list it in `registry.py`. Manifests can name it
once it is in `settings.process.EngineName` and `resources.accelerator.EngineImages`.
"""
