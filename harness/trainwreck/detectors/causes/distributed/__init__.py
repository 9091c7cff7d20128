"""How ranks share the data and the weights."""
