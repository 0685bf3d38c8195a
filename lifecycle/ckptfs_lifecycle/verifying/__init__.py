"""`verify`: finding damage, recording it, and repairing it."""
