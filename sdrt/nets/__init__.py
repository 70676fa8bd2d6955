"""Networks, one a file, with their weights named as diffusers names them."""
