"""Training data: files of conversations in, token ids with loss masks out.

files (files -> JSON values) -> records (values -> conversations, text or ids)
    -> chat (conversations -> ids and masks) -> tokenizing -> cache (on disk) -> dataset

`rules` ties the first three together, and `report` says what became of each record.
"""
