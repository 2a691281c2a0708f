"""`surefit init`: a first config, from a look at the model, the data and the hardware."""
