"""What the algorithms share. Nothing here is public unless ``sb3_extra`` exports it."""
