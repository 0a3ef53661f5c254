"""Each rule turns steps into findings, in order, and never looks ahead."""
