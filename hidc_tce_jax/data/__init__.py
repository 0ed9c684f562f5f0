"""Labels, features and word vectors, from users' files to arrays."""
