"""What people are told about each way of saving space. JSON and metrics use the keys."""

CAUSE_LABELS = {
    "dedup": "duplicates",
    "zeros": "zeros",
    "pairing": "low-precision copies",
    "delta": "deltas between saves",
    "planes": "float compression",
    "zstd": "zstd",
}
