"""BYOL and SimSiam: from one view of an image, predict the projection of another."""
