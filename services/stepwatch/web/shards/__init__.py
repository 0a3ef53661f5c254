"""Several shards shown as one fleet. With one store, none of this is imported."""
