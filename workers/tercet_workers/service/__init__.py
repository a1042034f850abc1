"""The gRPC handlers: a gateway's Session with its sequences, and a peer's Prefill and Fetch."""
