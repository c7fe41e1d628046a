"""The learning suite, by which a change to an algorithm's defaults is judged. Run ``python -m benchmarks.suite --help``."""
