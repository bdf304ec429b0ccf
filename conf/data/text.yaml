# Your own text: data=text data.train=FILE
train: ???
