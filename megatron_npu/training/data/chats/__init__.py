"""From a record to a chat, and from a chat to tokens."""
