"""One model's step loop, and the steps of a sequence whose KV overflows the hot tier."""
