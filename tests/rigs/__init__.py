"""Clusters, servers and faults that the tests use on a small scale and the benchmarks on a large one."""
