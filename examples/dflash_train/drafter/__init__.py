"""The drafter: its configuration, network, masks, objective and published folder. No threads in here."""
