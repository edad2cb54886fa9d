"""What both ends of a weight update must agree on. All but `leases` needs torch."""
