# The whole image and four tiles: five encoder passes.
base: fast
view: {tiles: 2}
