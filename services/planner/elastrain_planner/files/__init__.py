"""Task files and price lists, as people save them."""
