"""Each engine trains a module in its own way: in one process, or under DDP, FSDP2 or DeepSpeed."""
