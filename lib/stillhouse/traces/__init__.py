"""What a teacher said about each target token, as Parquet shards."""
