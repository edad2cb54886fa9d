"""What both ends of a weight update must agree on. All but `framing` needs torch."""
