"""Speed and learning benchmarks. See docs/results.md."""
