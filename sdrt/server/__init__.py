"""`sdrt serve`: the image routes of OpenAI and of A1111, and one page."""
