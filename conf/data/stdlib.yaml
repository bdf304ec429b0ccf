# The installed Python's standard library, with whole files held out.
train: null
