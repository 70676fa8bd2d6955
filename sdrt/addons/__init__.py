"""Networks that are used with a model, and are no part of it: ControlNets, IP-Adapters, tiny VAEs and upscalers."""
