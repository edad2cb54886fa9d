"""One engine: its step loop, its lifecycle and its live placement."""
