"""From a prompt to tokens: its tags, its emphasis and its vocabulary."""
