"""The table of speeds, as ratios against an earlier release in the same run."""
