"""What changes a running engine between its steps: weight updates, sleep and expert moves."""
