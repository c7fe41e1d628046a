"""Export a trained policy for use outside this package. See docs/saving.md."""
