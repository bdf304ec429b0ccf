"""`widthwise ladder`: small sizes at several lengths, a scaling law through them, and the target's forecast."""
