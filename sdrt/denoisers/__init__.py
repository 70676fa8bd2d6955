"""What families make their denoisers from: a staged network, the recognition of its files, and its conditions."""
