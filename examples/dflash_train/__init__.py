"""A trainer for DFlash speculative-decoding drafters: target threads feed drafter threads in one process."""
