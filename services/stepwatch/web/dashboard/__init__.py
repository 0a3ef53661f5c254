"""The pages. Each module has one page or download, and `routes` gathers them."""
