"""LoRA and its relatives: reading their files, computing their changes, and applying them."""
