"""What happens between steps: logging, validation, saving and stopping."""
