"""What a run leaves and shows: its folder, checkpoints, metrics and progress."""
