"""The most that a request may ask for."""

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
MAX_STEPS = 1000
MAX_FRAMES = 4093  # 1,024 latent frames, for which Wan has positions
MAX_BATCH = 100_000
MAX_PROMPT = 50_000  # characters
MAX_LIST = MAX_STEPS + 1  # items of a setting that is a list
