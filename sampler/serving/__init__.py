"""The gRPC service. Only `backend` and the modules that it alone imports know of an engine."""
