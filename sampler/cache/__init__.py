"""The KV cache's bookkeeping: pages, prefix hashes and a policy per kind of cache. No torch."""
