"""Keys, and the encryption of blobs."""
