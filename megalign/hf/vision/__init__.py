"""The part of a vision-language model that turns an image into embeddings."""
