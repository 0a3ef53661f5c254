"""The stepwatch command."""
