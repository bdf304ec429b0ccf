"""`widthwise coord-check`: do activations keep their size as the model widens?"""
