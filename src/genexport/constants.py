"""Numbers that several parts share. Like `errors`, this imports nothing."""

DEFAULT_MAX_BATCH = 64
PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_STD = (0.229, 0.224, 0.225)
