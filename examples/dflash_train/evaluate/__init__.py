"""Judging a drafter by speculative decoding, beside plain decoding of the same prompts."""
