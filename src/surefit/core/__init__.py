"""Holds what every layer uses: diagnoses, events and liveness. Nothing here imports torch."""
