"""Expert parallelism: rank 0 runs the engine, and the other ranks repeat what it does."""
