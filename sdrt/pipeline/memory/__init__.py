"""Making a model's networks fit the memory that there is."""
