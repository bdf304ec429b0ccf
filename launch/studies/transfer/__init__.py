"""`widthwise transfer`: does the best learning rate stay put as the model and the run grow?"""
