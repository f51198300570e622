"""Shots, scores, baselines and process measurement for all benchmarks."""
