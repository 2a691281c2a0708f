"""What a layout will take in memory and time, from the shapes of a model; and what `auto` makes of that."""
