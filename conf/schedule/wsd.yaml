# Warm-up, stable, linear decay. Unlike a cosine, it can be extended later.
kind: wsd
