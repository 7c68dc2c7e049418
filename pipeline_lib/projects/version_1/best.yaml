# Four tiles beside the whole image: five encoder passes.
base: fast
view: {tiles: 2}
ridge: {top_regions: 6}
