"""Published methods for noisy labels that apply to both tasks, and to any trained model."""
