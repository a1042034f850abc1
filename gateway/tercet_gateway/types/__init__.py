"""Types that all of the gateway shares: engine requests, tool results and errors."""
