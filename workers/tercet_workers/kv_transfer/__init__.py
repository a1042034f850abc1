"""Getting a sequence's KV pages without computing them: from the tiers here, from prefill or from a peer."""
