"""Back ends run a model on one kind of hardware. `base` is their interface, `architecture` what they run."""
