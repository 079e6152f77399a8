"""Plans of one stage, which run the user's own module alone, under DDP or under FSDP."""
