"""`surefit init` writes a first config after inspecting the model, the data and the hardware."""
