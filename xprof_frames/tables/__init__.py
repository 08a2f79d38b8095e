"""From a Space to the tables that users see, and edits of those."""
