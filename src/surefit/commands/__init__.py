"""What is done with a finished run: asking its model, scoring it, exporting it and publishing it."""
