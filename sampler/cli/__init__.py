"""The moe-sampler command: one module per subcommand."""
