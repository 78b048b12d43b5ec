"""Replacing a data set's answers with the target's own.

regeneration (the records, and which are done) -> answers (one conversation) -> local or endpoint (an engine)
"""
