"""GRPO loops to read and copy. Run them from the repository's root: `python -m examples.demo`."""
