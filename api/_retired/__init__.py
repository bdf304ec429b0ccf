"""Released names that the product itself no longer uses. They are kept for programs that do."""
