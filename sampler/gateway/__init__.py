"""OpenAI's, vLLM's and SGLang's HTTP APIs, in a process that is a client of the gRPC service."""
