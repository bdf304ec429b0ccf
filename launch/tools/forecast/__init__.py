"""`widthwise forecast`: a scaling law through finished runs, and the loss that it predicts."""
