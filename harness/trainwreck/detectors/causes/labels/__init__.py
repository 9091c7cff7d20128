"""What the labels teach."""
