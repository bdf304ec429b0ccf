# Warm-up, a constant learning rate, then a linear cooldown. Unlike a cosine schedule, it can be extended later.
kind: wsd
