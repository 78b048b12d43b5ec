"""From JSON values of any shape to conversations, plain text or token ids."""
