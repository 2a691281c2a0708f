"""Translates ChatLLaMA's config.yaml, with its DeepSpeed and PEFT files."""
