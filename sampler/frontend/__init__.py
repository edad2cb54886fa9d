"""Tokenizing, limits, stop strings and the queue of calls, for one engine or a fleet."""
