"""From a request to pictures: loading a model, planning its memory, and the recipe of a generation."""
