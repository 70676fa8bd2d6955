"""`sdrt batch`: a file of prompts to a folder of pictures."""
