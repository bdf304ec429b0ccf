"""Using a trained model: eval, sample and export."""
