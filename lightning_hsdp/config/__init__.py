"""The spellings that users write, turned into one frozen, typed record."""
