# Regression of a number from images or volumes, for a laptop CPU
recipe: classify-small
method: regress
