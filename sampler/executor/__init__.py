"""Runs a method on 1 to N ranks; starts the ranks and watches them."""
