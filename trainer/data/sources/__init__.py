"""Finding the files that data.train and data.val name, and reading their documents."""
