"""Loading a sequence's KV pages instead of computing them: from a lower tier, from prefill or from a peer."""
