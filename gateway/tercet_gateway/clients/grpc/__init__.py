"""The link to one of Tercet's own prefill or decode workers."""
