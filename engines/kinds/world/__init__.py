"""Latents from observations, futures from latents and actions, and frames from latents."""
