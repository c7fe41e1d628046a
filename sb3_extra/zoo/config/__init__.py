"""Find, read and check configs."""
