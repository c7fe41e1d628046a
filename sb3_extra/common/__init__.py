"""What every other package may import: argument checks, typed settings, and the marks of what is stored."""
