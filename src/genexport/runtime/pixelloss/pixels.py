"""How FractalGen codes a pixel: 256 levels for each colour, normalised with ImageNet's mean and deviation."""

PIXEL_LEVELS = 256
PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_STD = (0.229, 0.224, 0.225)

# The head that draws a guiding pixel has these sizes in every FractalGen.
GUIDE_WIDTH = 128
GUIDE_DEPTH = 3
GUIDE_HEADS = 4
