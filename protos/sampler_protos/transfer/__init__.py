"""What both ends of a weight update must agree on. Unlike the rest of this package, needs torch."""
