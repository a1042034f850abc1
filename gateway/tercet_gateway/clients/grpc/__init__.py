"""The client of prefill and decode workers that speak Tercet's gRPC protocol."""
