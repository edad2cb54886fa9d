"""The sampler: a rollout engine for Mixture-of-Experts models and its gRPC service."""
