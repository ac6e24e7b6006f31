"""What every layer stands on: threats, the oracle, the search, errors and files."""
