"""Picture files: reading them as people save them, writing them, and the settings recorded in them."""
