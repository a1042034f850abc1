"""The driver for `engine: tercet`, whose workers are the package `tercet_workers`."""
