"""`petdino serve`: detection over HTTP, which is also a Label Studio back end."""
