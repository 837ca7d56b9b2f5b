"""What worn storage does to a file."""

DAMAGES = "empty", "truncated", "zeroed", "missing"


def damage(path, how):
    content, half = path.read_bytes(), path.stat().st_size // 2
    if how == "missing":
        path.unlink()
    elif how == "zeroed":
        path.write_bytes(content[: half // 2] + bytes(half) + content[half // 2 + half :])
    else:
        path.write_bytes(content[: half if how == "truncated" else 0])
