"""The Dataset type, file readers, atomic writes and errors."""
