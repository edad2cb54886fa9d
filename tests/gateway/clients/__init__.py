"""Each runs another project's client against a gateway, and prints what it got as JSON."""
