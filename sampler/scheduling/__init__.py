"""Which tokens run in which step, and in which KV pages. Plain data; no torch."""
