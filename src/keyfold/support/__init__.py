"""What every layer uses: errors, files, checkpoints, seeds, progress and devices."""
