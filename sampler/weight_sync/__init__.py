"""Weight updates and export, for one rank or many, in a single server or a fleet."""
