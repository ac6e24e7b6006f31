"""The command. Each module imports PyTorch only inside its function, so that `--help` is quick."""
