"""gRPC: protobuf to and from plain data; access, health and metrics."""
