version = "8.2.0"
