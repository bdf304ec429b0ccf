"""`widthwise sweep`: tune the learning rate on a narrow proxy model, and write the wide model's config."""
