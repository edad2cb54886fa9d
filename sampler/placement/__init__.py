"""Decides which device holds each expert, from a routing trace and the devices' speeds."""
