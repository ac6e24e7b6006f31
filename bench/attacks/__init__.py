"""Each attack beside the peers that have it: `python -m bench.attacks --help`."""
