"""Networks that are used with a model, and are no part of it: adapters, detectors, tiny VAEs and upscalers."""
