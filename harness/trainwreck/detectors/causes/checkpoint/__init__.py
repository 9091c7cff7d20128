"""What is saved, loaded and resumed."""
