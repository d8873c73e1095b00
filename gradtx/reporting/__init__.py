"""What happened, as numbers, sentences, HTML and plots."""
