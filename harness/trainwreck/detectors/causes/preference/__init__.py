"""DPO, GRPO and their rewards."""
