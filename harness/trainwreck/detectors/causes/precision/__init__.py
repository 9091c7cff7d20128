"""What fp16 and bf16 lose."""
