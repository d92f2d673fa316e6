"""`exec` puts this folder on the path of the script's interpreter."""
