# Regression of a number from images or volumes, with an encoder of the published size
recipe: classify
method: regress
