"""Generating text with the target: in batches, to rewrite answers, and speculatively, to judge a drafter."""
