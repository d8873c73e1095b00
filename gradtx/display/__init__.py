"""Sentences and tables, as plain text and as HTML."""
