"""LoRA and its relatives: reading their dialects, computing their changes, and putting them on and off."""
