"""What runs inside the script's own processes during a trial: a short run whose writes are thrown away."""
