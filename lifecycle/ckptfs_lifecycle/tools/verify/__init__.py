"""`ckptfs verify`: finding and repairing damage."""
