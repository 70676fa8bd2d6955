"""Codecs: between pictures and the latents that a denoiser works on."""
