"""All of the code: `model`, `trainer` and `launch`. Nothing under this path is public."""
