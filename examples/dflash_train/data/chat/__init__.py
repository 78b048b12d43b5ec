"""From conversations to the tokens that a served target reads and writes."""
